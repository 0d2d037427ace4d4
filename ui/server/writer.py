"""What a dialect has to provide to answer a request: the events of a stream, and the same as one document."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from engine.case import Outcome, TokenLogprobs, ToolCall
from ui.server.errors import ApiError
from ui.server.gateway import Cleared, Question

Json = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """The next part of the model's thinking or of its answer, with the log-probabilities of the answer's tokens."""

    kind: Literal["thinking", "answer"]
    text: str
    logprobs: list[TokenLogprobs]


Piece = Text | ToolCall


class Writer(ABC):
    """Writes the response to one request. It is given every piece, whether or not the response is streamed."""

    media_type = "text/event-stream"
    last_bytes = b""  # after the last event of a stream that ended well

    def __init__(self) -> None:
        self.model, self.prompt_tokens = "", 0
        self.logprobs: list[TokenLogprobs] = []  # of the whole answer

    def open(self, cleared: Cleared) -> Iterable[Json]:
        self.model, self.prompt_tokens = cleared.name, cleared.prompt_tokens
        return self.begin()

    def begin(self) -> Iterable[Json]:
        return ()

    def add(self, piece: Piece) -> Iterable[Json]:
        return ()

    def end(self, outcome: Outcome) -> Iterable[Json]:
        return ()

    def fail(self, error: ApiError) -> Iterable[Json]:
        """Return the events that end a stream after its status has been sent."""
        return ()

    @abstractmethod
    def whole(self, outcome: Outcome) -> Json:
        """Return the response to a request that is not streamed. `end` has been called."""

    def frame(self, event: Json) -> bytes:
        """Return an event as the stream carries it. That is a server-sent event, named after its type if it has one."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return b"%sdata: %s\n\n" % (name.encode(), one_line(event))

    def ping(self) -> bytes:
        """Return what keeps a client waiting, while the model loads or reads a long prompt."""
        return b": ping\n\n"


@dataclass(frozen=True)
class Translated:
    """What a dialect makes of a request."""

    question: Question
    writer: Writer
    streams: bool | None = False


def one_line(event: Json) -> bytes:
    """Return JSON without the three Unicode characters that some clients take for the end of a line."""
    data = msgspec.json.encode(event)
    for character in "" if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def is_cut(outcome: Outcome) -> bool:
    """Return whether a reply ended at a limit, and not because it was complete."""
    return outcome.finish_reason in ("max_tokens", "context")
