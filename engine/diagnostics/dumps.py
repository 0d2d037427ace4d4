"""Read the exception and the modules of a minidump. The rest of the file, which can be gigabytes, is never read."""

import io
from dataclasses import dataclass
from typing import Any, BinaryIO

from minidump.common_structs import MINIDUMP_LOCATION_DESCRIPTOR
from minidump.directory import MINIDUMP_DIRECTORY
from minidump.streams.ExceptionStream import MINIDUMP_EXCEPTION_STREAM
from minidump.streams.ModuleListStream import MINIDUMP_MODULE_LIST, MinidumpModule

from engine.base.errors import UserError

SIGNATURE = b"MDMP"
_MODULE_LIST, _EXCEPTION, _ENTRY_BYTES = 4, 6, 12
_MOST_READ_BYTES = 2**21


@dataclass(frozen=True)
class Dump:
    modules: dict[str, str | None]  # the version of each, by its path; the program comes first
    code: int | None = None  # that of the exception, if the dump has one
    module: str | None = None  # the path of the one that holds the exception's address
    offset: int = 0


class _Strict:
    """A stream that raises an error at its end, and after a limit. The library would trust any count in the file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._left = stream, _MOST_READ_BYTES
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0 or len(data := self._stream.read(size)) < size:
            raise EOFError
        return data


def read_dump(stream: BinaryIO, name: object) -> Dump:
    try:
        return _read(_Strict(stream))
    except (EOFError, ValueError, KeyError, io.UnsupportedOperation) as error:
        raise UserError(f"{name} is a minidump, but it is damaged or incomplete. Get a fresh copy.") from error


def _read(stream: _Strict) -> Dump:
    stream.seek(8)
    count, directory = (int.from_bytes(stream.read(4), "little") for _ in range(2))
    places = {}
    for index in range(count):
        stream.seek(directory + index * _ENTRY_BYTES)
        if (kind := MINIDUMP_DIRECTORY.get_stream_type_value(stream)) in (_MODULE_LIST, _EXCEPTION):
            places[kind] = MINIDUMP_LOCATION_DESCRIPTOR.parse(stream).Rva
    stream.seek(places[_MODULE_LIST])
    modules = [MinidumpModule.parse(each, stream) for each in MINIDUMP_MODULE_LIST.parse(stream).Modules]
    versions = {each.name: _version(each.versioninfo) for each in modules}
    if _EXCEPTION not in places:
        return Dump(versions)
    stream.seek(places[_EXCEPTION])
    record = MINIDUMP_EXCEPTION_STREAM.parse(stream).ExceptionRecord
    address = record.ExceptionAddress
    holder = next((each for each in modules if each.baseaddress <= address < each.endaddress), None)
    return Dump(
        versions, record.ExceptionCode_raw, holder and holder.name, address - (holder.baseaddress if holder else 0)
    )


def _version(fixed: Any) -> str | None:
    high, low = fixed.dwFileVersionMS, fixed.dwFileVersionLS
    return f"{high >> 16}.{high & 0xFFFF}.{low >> 16}.{low & 0xFFFF}" if high or low else None
