"""Read a JSON document that is too large for memory, one value at a time.

Only the outer value and its arrays are walked here. Each value in them goes to Python's own parser, which keeps large
integers exact and lets half of a surrogate pair be noticed. The streaming libraries built on YAJL do neither.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

_CHUNK_CHARACTERS = 2**18
_LONGEST_TOKEN = 16  # an error this near to the end of what has been read may only mean that more is to come
_SPACE = re.compile(r"[ \t\r\n]*")


class JsonStream:
    """Its methods raise a ValueError if the document is not valid JSON."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), newline="")
        self._decoder = json.JSONDecoder()
        self._text, self._at, self._lines_before = "", 0, 0

    def keys(self) -> Iterator[Any]:
        """Yield the keys of the outer object. After each, the caller reads its `value` or its `items`."""
        for _ in self._members("{", "}"):
            key = self.value()
            self._take(":")
            yield key
        self.require_end()

    def require_end(self) -> None:
        if self.peek():
            raise self._error("Extra data", self._at)

    def items(self) -> Iterator[Any]:
        """Yield the values of the array that comes next."""
        return (self.value() for _ in self._members("[", "]"))

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if not (may_go_on and self._read_more()):
                    raise self._error(error.msg, error.pos) from error
            else:
                if len(self._text) - end >= _LONGEST_TOKEN or not self._read_more():  # a number may go on too
                    self._at = end
                    return value

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            self._at = match.end() if (match := _SPACE.match(self._text, self._at)) else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._error(f"Expecting '{mark}'", self._at)
        self._at += 1

    def _read_more(self) -> bool:
        """Read on, and return False at the end. The amount doubles, so a long value is parsed only a few times."""
        if more := self._stream.read(max(_CHUNK_CHARACTERS, len(self._text) - self._at)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, message: str, at: int) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return ValueError(f"{message.removesuffix(' at').removesuffix(' starting')} in line {line:,}")
