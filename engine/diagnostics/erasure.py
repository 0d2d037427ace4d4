"""Remove a deleted chat's text from the files that diagnostics and the lab keep in the data folder.

None of them names the chat that its Case came from, and those of earlier releases never will. So a Case is recognised
by its messages.
"""

import contextlib
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from engine.base.errors import UserError
from engine.base.files import JSON_LIMIT_BYTES, remove_leftovers
from engine.case import CASE_FORMAT, Case, take_unknown_options
from engine.chats.branches import message_of
from engine.chats.records import Chat
from engine.diagnostics.grid import MATRIX_FILE, saved_matrix_case
from engine.diagnostics.last_run import LastRun

_TELLING_CHARACTERS = 12  # a shorter text, such as "Hello", could have come from anywhere
_START_CHARACTERS = 40


def erase_copies(home: Path, last_run: LastRun, chat: Chat) -> None:
    """Delete the last run, the last matrix, and the window's reports and shrunk Cases, if they quote this chat."""
    seeds = {turn.request.options.seed for turn in chat.turns}
    whole = "\n\n".join(f"{message_of(turn, turn.sources).content}\n\n{turn.searchable_text()}" for turn in chat.turns)

    def is_from_chat(case: Case) -> bool:
        texts = [message.content.strip() for message in case.messages if message.role != "system"]
        if case.options.seed in seeds and any(text[:_START_CHARACTERS] in whole for text in texts):
            return True
        return sum(map(len, texts)) >= _TELLING_CHARACTERS and all(text in whole for text in texts)  # as after a shrink

    last_run.forget(is_from_chat)
    for path in last_run.path, home / MATRIX_FILE:
        remove_leftovers(path)
    for path, case in _stored_cases(home):
        if is_from_chat(case):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _stored_cases(home: Path) -> Iterator[tuple[Path, Case]]:
    """Yield each Case that can be read, with the file or the folder that holds its text."""
    if case := saved_matrix_case(home):
        yield home / MATRIX_FILE, case
    for path in sorted(home.glob("lab/*/*.json")):
        with contextlib.suppress(UserError, OSError):
            yield path.parent, CASE_FORMAT.read(path, take_unknown_options)
    for path in sorted(home.glob("reports/*.zip")):
        data = b""
        with (
            contextlib.suppress(zipfile.BadZipFile, zlib.error, KeyError, OSError),
            zipfile.ZipFile(path) as report,
            report.open("case.json") as member,
        ):
            data = member.read(JSON_LIMIT_BYTES)
        with contextlib.suppress(UserError):
            yield path, CASE_FORMAT.parse(data, path, take_unknown_options)
