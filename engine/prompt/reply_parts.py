"""Split a reply, as it streams, into the model's thinking, its answer and its tool calls."""

import hashlib
from dataclasses import dataclass

from engine.case import Options, ToolCall
from engine.models.abilities import ToolFormat
from engine.prompt import tool_calls
from engine.prompt.thinking import split_thinking

_ID_CHARACTERS = 9  # Mistral's templates refuse any other length


@dataclass(frozen=True)
class ThinkingDelta:
    """The next part of the model's thinking."""

    text: str


@dataclass(frozen=True)
class AnswerDelta:
    """The next part of the answer, which is the reply without its thinking, its tool calls and their markers."""

    text: str


PartDelta = ThinkingDelta | AnswerDelta | ToolCall


class ReplyParts:
    """Text that may be the start of a marker is held back, so the deltas always add up to the final parts."""

    def __init__(
        self, began_in_thinking: bool, form: ToolFormat | None, options: Options, prompt_tokens: int = 0
    ) -> None:
        self.thinking, self.answer, self.tool_calls = "", "", list[ToolCall]()
        self._began, self._tools, self._form = began_in_thinking, options.tools or [], form if options.tools else None
        self._salt = options.seed, prompt_tokens  # so that ids differ between turns, but a replay repeats them
        self._is_raw, self._most_calls = options.task == "complete", 1 if options.single_call else None
        self.is_thinking = began_in_thinking

    @property
    def is_complete(self) -> bool:
        """Whether the reply has made the only call that it may make."""
        return len(self.tool_calls) == self._most_calls

    def advance(self, reply: str, *, is_growing: bool, is_cut: bool = False) -> list[PartDelta]:
        """Take the whole reply so far, and return what is new in it. One that `is_cut` may end in half a call."""
        thinking, answer, calls = self._split(reply, is_growing)
        if is_cut and self._form and len(calls) == len(self.tool_calls):  # half a call is no part of the answer
            answer = self._split(reply, is_growing=True)[1]
        deltas: list[PartDelta] = [ThinkingDelta(more)] if (more := thinking[len(self.thinking) :]) else []
        deltas += [AnswerDelta(more)] if (more := answer[len(self.answer) :]) else []
        self.thinking, self.answer = max(thinking, self.thinking, key=len), max(answer, self.answer, key=len)
        for name, arguments in calls[len(self.tool_calls) : self._most_calls]:
            digest = hashlib.sha256(repr((self._salt, len(self.tool_calls))).encode()).hexdigest()
            self.tool_calls.append(ToolCall(name, arguments, digest[:_ID_CHARACTERS]))
            deltas.append(self.tool_calls[-1])
        return deltas

    def _split(self, reply: str, is_growing: bool) -> tuple[str, str, list[tool_calls.Call]]:
        calls: list[tool_calls.Call] = []
        if self._is_raw:
            return "", reply, calls
        if self._form == "harmony":
            reply, calls = tool_calls.split_harmony_calls(reply, is_growing=is_growing)
        thinking, answer, self.is_thinking = split_thinking(reply, self._began, is_growing=is_growing)
        if self._form and self._form != "harmony":
            answer, calls = tool_calls.split_calls(answer, self._form, self._tools, is_growing=is_growing)
        return thinking, answer, calls
