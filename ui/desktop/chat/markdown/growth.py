"""Recognise the growth of a streaming reply that can be shown without rendering its Markdown again."""

import re

_PLAIN = r"[^\s\x00-\x1f\x7f\\`*_~\[\]<>|#&$]"  # a character that is never markup
_PLAIN_WORDS = re.compile(rf"(?: ?{_PLAIN})*")
_PLAIN_ENDING = re.compile(rf"[^\W\d_](?: ?{_PLAIN})*\Z")
_UNSETTLED = re.compile(r"[<\\|$]|\]\(|```|~~~|://|www\.", re.IGNORECASE)  # the following text can change its meaning


def plain_addition(before: str, after: str) -> str | None:
    """Return the text that `after` adds to `before`, if it is only plain words at the end of a line of prose.

    Most of a reply's tokens are of this kind. For any other change, return None.
    """
    shown = before.rstrip(" ")
    added, line = after[len(shown) :].rstrip(" "), shown[shown.rfind("\n") + 1 :]
    is_prose = _PLAIN_ENDING.search(line[-12:]) and not _UNSETTLED.search(line + added)
    return added if is_prose and after.startswith(before) and _PLAIN_WORDS.fullmatch(added) else None
