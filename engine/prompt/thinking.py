"""Separate a reasoning model's thinking, which it writes between <think> tags, from its answer."""

import re
from typing import NamedTuple

_OPEN, _CLOSE = "<think>", "</think>"
_CLOSE_ALONE = re.compile(rf"\n{_CLOSE}[ \t]*\n")


class Parts(NamedTuple):
    """A reply, split into the model's thinking and its answer. Either may be empty."""

    thinking: str
    answer: str
    is_thinking: bool = False  # the answer has not begun


def split_thinking(reply: str) -> Parts:
    """Split a reply, which may be unfinished. One without thinking tags is all answer."""
    text = reply.lstrip()
    if text.startswith(_OPEN):
        thinking, closed, answer = text.removeprefix(_OPEN).partition(_CLOSE)
        return Parts(thinking.strip(), answer.lstrip("\n"), not closed)
    # Some templates put the opening tag in the prompt, so the reply has only the closing one. Inside a code block,
    # that tag is merely being quoted.
    if (close := _CLOSE_ALONE.search(reply)) and reply.count("```", 0, close.start()) % 2 == 0:
        return Parts(reply[: close.start()].strip(), reply[close.end() :].lstrip("\n"))
    return Parts("", reply)


def answer_of(reply: str) -> str:
    """Return a reply's answer without its thinking, or the thinking if there is no answer."""
    thinking, answer, _ = split_thinking(reply)
    return answer or thinking
