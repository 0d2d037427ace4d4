"""Read the rows of a damaged SQLite file page by page, without SQLite.

SQLite reaches a row only through the file's first page and the inner pages of the row's table, so losing one of those
hides rows that are whole. Its own recovery extension is not part of Python's sqlite3. The layouts that are read here
are those of https://sqlite.org/fileformat.html.
"""

import contextlib
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, Self

from engine.chats.connection import log_of, size_of

Row = tuple[Any, ...]
_USUAL_PAGE_BYTES = 4096
_PAGE_SIZES = {2**power for power in range(9, 16)}
_TABLE_LEAF = b"\x0d"
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_FIXED_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)  # the size of a value, by its serial type
_REAL, _ZERO, _ONE = 7, 8, 9
_UNREADABLE = (IndexError, ValueError, struct.error, OSError)


class Pages:
    """The pages of a file, each as the last commit in the file's write-ahead log left it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._log = log_of(path).open("rb") if log_of(path).exists() else None
        header = self._file.read(18)
        stated = int.from_bytes(header[16:]) if header.startswith(b"SQLite format 3") else 0
        self._page_bytes = stated if stated in _PAGE_SIZES else _USUAL_PAGE_BYTES
        self.count = -(-size_of(path) // self._page_bytes)
        self._in_log: dict[int, int] = {}  # by a page's number: where the log holds it
        self._read_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._log:
            self._log.close()

    def rows(self, number: int, widths: Container[int]) -> Iterator[tuple[int, Row]]:
        """Yield the rowid and the values of each whole row of a page that has one of these numbers of columns.

        Deleted rows are not among them: the history is always written with secure_delete, which zeroes a freed page.
        """
        with contextlib.suppress(*_UNREADABLE):
            page = self._page(number)
            if page.startswith(_TABLE_LEAF):
                for start in struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, 8):
                    with contextlib.suppress(*_UNREADABLE):
                        size, start = _varint(page, start)
                        rowid, start = _varint(page, start)
                        if len(_serial_types(page[start : start + 128])[0]) in widths:
                            yield rowid, _values(self._record(page, start, size))

    def _read_log(self) -> None:
        if not self._log:
            return
        salt, uncommitted = self._log.read(_LOG_HEADER_BYTES)[16:24], {}
        frame_bytes = _FRAME_HEADER_BYTES + self._page_bytes
        while len(frame := self._log.read(frame_bytes)) == frame_bytes and frame[8:16] == salt:
            number, count_at_commit = struct.unpack_from(">II", frame)
            uncommitted[number] = self._log.tell() - self._page_bytes
            if count_at_commit:
                self._in_log.update(uncommitted)
                self.count, uncommitted = count_at_commit, {}
        self.count = min(self.count, max(self._file.seek(0, 2) // self._page_bytes + 1, *self._in_log, 0))

    def _page(self, number: int) -> bytes:
        if self._log and number in self._in_log:
            self._log.seek(self._in_log[number])
            return self._log.read(self._page_bytes)
        self._file.seek((number - 1) * self._page_bytes)
        return self._file.read(self._page_bytes)

    def _record(self, page: bytes, start: int, size: int) -> bytes:
        """Return a record of `size` bytes. What does not fit its page is in a chain of overflow pages."""
        most_local = self._page_bytes - 35
        if size <= most_local:
            return page[start : start + size]
        least_local = (self._page_bytes - 12) * 32 // 255 - 23
        local = least_local + (size - least_local) % (self._page_bytes - 4)
        end = start + (local if local <= most_local else least_local)
        record, following, seen = bytearray(page[start:end]), int.from_bytes(page[end : end + 4]), {0}
        while len(record) < size and following not in seen:
            seen.add(following)
            overflow = self._page(following)
            record += overflow[4:]
            following = int.from_bytes(overflow[:4])
        return bytes(record[:size])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends. None of ours needs the ninth byte that the format allows."""
    value = 0
    for end in range(at + 1, at + 9):
        value = value << 7 | data[end - 1] & 0x7F
        if data[end - 1] < 0x80:
            return value, end
    raise ValueError("too long a number")


def _serial_types(record: bytes) -> tuple[list[int], int]:
    """Return the serial type of each value in a record, and where the first value starts."""
    (end, at), kinds = _varint(record, 0), []
    while at < end:
        kind, at = _varint(record, at)
        kinds.append(kind)
    return kinds, end


def _values(record: bytes) -> Row:
    kinds, at = _serial_types(record)
    values: list[object] = []
    for kind in kinds:
        is_text = kind >= len(_FIXED_BYTES)
        data = record[at : (at := at + ((kind - 12) // 2 if is_text else _FIXED_BYTES[kind]))]
        if is_text:
            values.append(data.decode())
        elif kind == _REAL:
            values.append(struct.unpack(">d", data)[0])
        else:
            values.append({0: None, _ZERO: 0, _ONE: 1}.get(kind, int.from_bytes(data, signed=True)))
    if at != len(record):
        raise ValueError("the record is cut short")
    return tuple(values)
