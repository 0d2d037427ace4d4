"""Tell a reasoning model's thinking from its answer."""

import re
from typing import NamedTuple

_OPEN, _CLOSE = "<think>", "</think>"
_CLOSE_ALONE = re.compile(rf"\n{_CLOSE}[ \t]*\n")


class Parts(NamedTuple):
    thinking: str
    answer: str
    is_thinking: bool = False  # the answer has not begun


def split_thinking(reply: str) -> Parts:
    text = reply.lstrip()
    if text.startswith(_OPEN):
        thinking, closed, answer = text.removeprefix(_OPEN).partition(_CLOSE)
        return Parts(thinking.strip(), answer.lstrip("\n"), not closed)
    # Some templates write the opening tag themselves. In a code block, the closing one is merely quoted.
    if (close := _CLOSE_ALONE.search(reply)) and reply.count("```", 0, close.start()) % 2 == 0:
        return Parts(reply[: close.start()].strip(), reply[close.end() :].lstrip("\n"))
    return Parts("", reply)


def answer_of(reply: str) -> str:
    """Or the thinking, if that is all there is."""
    thinking, answer, _ = split_thinking(reply)
    return answer or thinking
