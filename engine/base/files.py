"""Read files with a size limit and a clear error, and write ours so that a crash never leaves half of one."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec

from engine.base.errors import NoSpaceError, UserError
from engine.base.units import format_bytes

T = TypeVar("T")
JSON_LIMIT_BYTES = 16 * 2**20
_SCANNER_PATIENCE_S = 3.0


def read_limited(stream: BinaryIO, limit_bytes: int, name: object) -> bytes:
    """Read all of a stream, or refuse it if it is too long. `name` is what the error calls it."""
    data = stream.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise UserError(f"{name} is larger than the limit of {format_bytes(limit_bytes)}. Use a smaller one.")
    return data


class Decoded(NamedTuple):
    """A file's text. `code_page` names its encoding unless that is Unicode, since a code page is only ever a guess."""

    text: str
    code_page: str | None


def decode_text(data: bytes, name: object) -> Decoded:
    """Return the text of a user's file, in whichever encoding it was saved, with plain line ends."""
    import chardet  # slow to import, and the window starts without it

    # Source code can look like UTF-7 or HZ by chance, and a log with colour codes looks like no text at all.
    encoding = chardet.detect(data, max_bytes=len(data) or 1, exclude_encodings=["utf-7", "hz"])["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise UserError(f"{name} is not text in a known encoding. Save it as UTF-8 and try again.") from error
    is_unicode = text.isascii() or encoding.lower().startswith("utf")
    return Decoded(re.sub(r"\r\n?", "\n", text), None if is_unicode else encoding)


def read_text(stream: BinaryIO, limit_bytes: int, name: object) -> str:
    """Read all of a user's text from a stream. `name` is what an error calls it."""
    return decode_text(read_limited(stream, limit_bytes, name), name).text


def read_json(path: Path, kind: type[T]) -> T:
    """Read a JSON file that another program defines, such as a model's configuration, and check it against `kind`.

    Our own files have a version number, and are read through `engine.base.formats`.
    """
    with path.open("rb") as stream:
        return convert_json(decode_json(read_limited(stream, JSON_LIMIT_BYTES, path), path), kind, path)


def decode_json(data: bytes, name: object, *, whole_characters: bool = False) -> Any:
    """Parse JSON. `whole_characters` refuses half of a surrogate pair, which can be neither shown nor saved."""
    try:
        document = json.loads(data)
        if whole_characters:
            msgspec.json.encode(document)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON ({error}). Correct it, or get a fresh copy.") from error
    return document


def convert_json(document: Any, kind: type[T], name: object) -> T:
    """Check parsed JSON against `kind`, and return it as that type."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{name} has an unexpected content: {error}. Correct it, or get a fresh copy.") from error


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: Any, *, is_private: bool = False) -> None:
    """Replace a file with a value's JSON. Only this user can read a file that `is_private`."""
    with replacing(path) as scratch:
        scratch.touch(0o600 if is_private else 0o666)
        scratch.write_bytes(to_json(value))


def lock_for(path: Path) -> contextlib.AbstractContextManager[object]:
    """Return the lock that keeps other processes and threads out while a file is read, changed and written back."""
    from filelock import FileLock  # takes about 20 ms, and the window starts without it

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        publish(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files that `replacing` left beside `path` when its process was killed."""
    for leftover in path.parent.glob(f".{path.name}.*.tmp*"):
        with contextlib.suppress(OSError):  # on Windows, another process may be writing it
            leftover.unlink()


def publish(source: Path, target: Path) -> Path:
    """Rename a finished file or folder to `target`, once all of it is on the disk, and return `target`.

    A system may write the rename before the content, so without the flush a power cut could leave an empty file in
    the place of a good one.
    """
    flush_all(source)
    rename(source, target)
    _flush(target.parent)
    return target


def rename(source: Path, target: Path) -> Path:
    """Rename a file or a folder, replacing any file at `target`, and return that.

    Windows refuses while another program has a file open, as a virus scanner has each new one for a moment.
    """
    until_s = time.monotonic() + _SCANNER_PATIENCE_S
    while True:
        try:
            return source.replace(target)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > until_s:
                raise
            time.sleep(0.05)


def flush_all(path: Path) -> None:
    """Wait until a file, or a folder with all that it holds, is on the disk."""
    for each in path, *path.rglob("*"):
        if not each.is_symlink():
            _flush(each)


def delete(path: Path) -> None:
    """Delete a file or a folder, as far as the system allows. Of a link, only the link is deleted."""
    with contextlib.suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def link(source: Path, target: Path) -> bool:
    """Give a file a second name, which takes no space. Return False across drives, or on one without hard links."""
    try:
        target.hardlink_to(source)
    except (OSError, NotImplementedError):
        return False
    return True


def require_space(folder: Path, size: int, what: object) -> None:
    """Raise a UserError unless `folder` has room to grow to `size` bytes, counting the files that it already holds."""
    needed, free = size - sum(path.stat().st_size for path in folder.iterdir()), shutil.disk_usage(folder).free
    if needed > free:
        raise NoSpaceError(
            f"{what} needs {format_bytes(needed)} of disk space, and {format_bytes(free)} is free in {folder}. "
            "Free some space. If that folder is in the library, 'dmlchat models move' can move it to another drive."
        )


def disk_bytes(folder: Path) -> int:
    """Return the space that a folder's files take. A file with several hard links counts for each in equal shares."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it was deleted meanwhile
                status = Path(parent, name).lstat()
                total += status.st_size // max(status.st_nlink, 1)
    return total


def _flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except PermissionError:
        return  # Windows can flush neither a folder nor a read-only file
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
