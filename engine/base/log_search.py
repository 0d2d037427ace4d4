"""Search a log for many patterns at once, in a time that grows only in proportion to the log's length.

Patterns run on RE2, which cannot backtrack. They see a squeezed form of the log, without whatever differs between two
copies of one message: white space, quotation marks, backslashes, colour codes, escapes and memory addresses.
"""

import bisect
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import re2

_BLOCK_BYTES, _OVERLAP_BYTES = 2**16, 2**13  # a message that crosses the end of a block is whole in the overlap
_GAP = re.compile(r" ~(\d{0,3}) ")
_USUAL_GAP = 800
_STATUS_CODE = re.compile(r"0x([0-9A-F]{8})")
_IGNORED = b" \t\r\n\v\f\0\\\"'`*>|"
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,20}+[A-Za-z]")
_ADDRESS = re.compile(rb"0000(?<![0-9A-Fa-f]0000)[0-9A-Fa-f]{12}(?![0-9A-Fa-f])")
_ESCAPE = re.compile(rb"\\(?:r\\n|n(?!v)|(?:u001[bB]|x1b)\[[0-9;]{0,20}+m|u00(?:00|22|27|3[eE]|60)|x00)")
_DECORATIONS = (*(mark.encode() for mark in "\xa0│“”‘’"), b"&quot;", b"&#39;", b"&#x27;", b"&gt;")  # noqa: RUF001
# Windows' own libraries tell a debugger about errors that they go on to handle. Such a line says nothing about the
# runtime, whatever its code. The exception is 800711C7, which means that a file was blocked.
_HANDLED_BY_WINDOWS = re.compile(
    rb"(?:onecore|mincore|minkernel|pcshell|avcore|combase\.|Windows\.(?:UI|Storage)|Microsoft\.UI\.)[^!:]{0,160}+!"
    rb"[0-9A-F]{0,16}+:\(caller:[0-9A-F]{0,16}+\)\w{1,9}+\(\d{1,9}+\)tid\(\w{1,8}+\)(?!800711C7)[0-9A-F]{8}"
    rb"(?:Theparameterisincorrect|Thespecifiedmodulecouldnotbefound|Notenoughmemoryresources)?"
)


def _options() -> Any:
    options = re2.Options()
    options.encoding, options.case_sensitive, options.max_mem = re2.Options.Encoding.LATIN1, False, 2**26
    return options


@functools.cache
def compile_linear(source: str) -> re.Pattern[bytes]:
    """Compile a regular expression with RE2, to search bytes without regard to case."""
    pattern: re.Pattern[bytes] = re2.compile(source.encode(), _options())  # it has the methods that we use
    return pattern


def as_bytes(text: str) -> bytes:
    """Return a log as UTF-8, with one kind of line ending, and without NULs and colour codes."""
    data = text.encode("utf-8", "ignore").translate(None, b"\0")
    return _COLOUR.sub(b"", data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n"))


def squeeze(data: bytes) -> bytes:
    """Return a part of a log in the form that patterns see."""
    data = _ESCAPE.sub(b"", _ADDRESS.sub(b"", data).replace(b"\\\\", b" "))
    for decoration in _DECORATIONS:
        data = data.replace(decoration, b"")
    data = data.translate(None, _IGNORED)
    return _HANDLED_BY_WINDOWS.sub(b"", data) if b")tid(" in data else data


@dataclass(frozen=True)
class Pattern:
    """A regular expression, or two of them, of which the second must begin within `gap` characters of the first."""

    pieces: tuple[str, ...]
    gap: int

    @staticmethod
    def parse(source: str) -> "Pattern":
        """Read `A`, `A ~ B` or `A ~GAP B`. Spaces are ignored, and 0x12345678 also matches that code in decimal."""
        first, *rest = _GAP.split(_STATUS_CODE.sub(_spellings, source), maxsplit=1)
        pieces = tuple(piece.replace(" ", "") for piece in (first, *rest[1:]))
        return Pattern(pieces, int(rest[0]) if rest and rest[0] else _USUAL_GAP)

    def search(self, squeezed: bytes) -> list[re.Match[bytes]]:
        """Return where each piece matches in the pattern's first occurrence. The list is empty if there is none."""
        first, *others = map(compile_linear, self.pieces)
        position = 0
        while start := first.search(squeezed, position):
            if not others:
                return [start]
            if not (end := others[0].search(squeezed, start.end())):
                break
            position = end.start() - self.gap  # no earlier start is near enough to this end, or to a later one
            if position <= start.start():
                return [start, end]
        return []


def _spellings(code: re.Match[str]) -> str:
    number = int(code[1], 16)
    return f"({code[1]}|{number}|{number - 2**32})"


class PatternSet:
    """Patterns that are compiled together, so that one pass over a text tells which of their pieces it holds."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._pieces = list(dict.fromkeys(piece for pattern in patterns for piece in pattern.pieces))
        self._set = re2.Set.SearchSet(_options())
        for piece in self._pieces:
            self._set.Add(piece.encode())
        self._set.Compile()

    def pieces_in(self, squeezed: bytes) -> set[str]:
        return {self._pieces[index] for index in self._set.Match(squeezed) or ()}


@dataclass(frozen=True)
class Hit:
    """Where a pattern was found, and the text of each of its named groups."""

    block: int
    offset: int
    groups: dict[str, str]


class LogIndex:
    """A log from `as_bytes`, divided into blocks, with the pieces of the `patterns` that each block holds."""

    def __init__(self, log: bytes, patterns: PatternSet) -> None:
        self._log = log
        self._blocks = [squeeze(self._block(start)) for start in range(0, len(log), _BLOCK_BYTES)]
        self._pieces = [patterns.pieces_in(block) for block in self._blocks]

    def find(self, pattern: Pattern) -> Hit | None:
        """Return the first occurrence of one of the patterns."""
        for number, (block, pieces) in enumerate(zip(self._blocks, self._pieces, strict=True)):
            if pieces.issuperset(pattern.pieces) and (matches := pattern.search(block)):
                groups = {_text(name): _text(value) for m in matches for name, value in m.groupdict().items() if value}
                return Hit(number, matches[0].start(), groups)
        return None

    def line_of(self, hit: Hit) -> int:
        """Return the number of the log's line in which a hit begins."""
        start = hit.block * _BLOCK_BYTES
        lines = self._block(start).split(b"\n")
        before = bisect.bisect(range(1, len(lines)), hit.offset, key=lambda n: len(squeeze(b"\n".join(lines[:n]))))
        return self._log.count(b"\n", 0, start) + before + 1

    def _block(self, start: int) -> bytes:
        return self._log[start : start + _BLOCK_BYTES + _OVERLAP_BYTES]


def _text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value[:200].decode("utf-8", "ignore")
