"""Split a command that a user typed into a field. No shell is involved, so nothing in it is expanded."""

import shlex

from engine.base.errors import UsageError


def words_of(command: str) -> tuple[str, ...]:
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # a backslash is a part of a Windows path
    try:
        return tuple(words)
    except ValueError as error:
        raise UsageError("The command has a quotation mark without its partner. Add the other one.") from error
