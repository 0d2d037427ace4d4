"""Read files from outside with a size limit and a clear error, and write our own without a torn state."""

import json
import math
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from engine.base.errors import UserError
from engine.base.units import format_bytes

T = TypeVar("T")
JSON_LIMIT_BYTES = 16 * 2**20


class TooNewError(UserError):
    """A newer release wrote the file, so this one must neither read nor replace it."""


def read_limited(stream: BinaryIO, limit_bytes: int, name: object) -> bytes:
    data = stream.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise UserError(f"{name} is larger than the limit of {format_bytes(limit_bytes)}. Use a smaller one.")
    return data


def read_text(stream: BinaryIO, limit_bytes: int, name: object) -> str:
    """Read a user's text in any form of Unicode. Guessing at code pages would misread some short UTF-8 with emoji."""
    from charset_normalizer import from_bytes

    data = read_limited(stream, limit_bytes, name)
    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=math.inf).best()
    if match is None:
        raise UserError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8 and try again.")
    return re.sub(r"\r\n?", "\n", str(match))


def read_json(path: Path, kind: type[T], *, version: int | None = None, limit_bytes: int = JSON_LIMIT_BYTES) -> T:
    """Read and validate a JSON file. `version` is the newest value of its "version" field that we know."""
    with path.open("rb") as stream:
        return parse_json(read_limited(stream, limit_bytes, path), path, kind, version=version)


def parse_json(data: bytes, path: object, kind: type[T], *, version: int | None = None) -> T:
    try:
        document = json.loads(data)
        if version is not None:
            msgspec.json.encode(document)  # JSON can spell half a character, which could be neither shown nor saved
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it, or get a fresh copy.") from error
    found = document.get("version") if isinstance(document, dict) else None
    if version is not None and isinstance(found, int) and found > version:
        raise TooNewError(
            f"A newer DML Chat saved {path} (format {found}; this version reads up to {version}). "
            "Update DML Chat to open it. The file is unchanged."
        )
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} has an unexpected content: {error}. Correct it, or get a fresh copy.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def to_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(to_json(value))
