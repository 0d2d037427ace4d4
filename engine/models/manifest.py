"""List the files of a folder that we downloaded or converted, so that a missing or cut one is noticed later."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.formats import JsonFormat

MANIFEST_NAME = ".files.json"  # a dot-file, so it is part of neither a Case's hashes nor a folder's stamp
_EDITABLE = (".json", ".jinja")  # a user may shorten these on purpose


class _Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    sizes: dict[str, int]


_FORMAT = JsonFormat(_Manifest, 1)


def write_manifest(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("[!.]*")) if file.is_file()}
    _FORMAT.write(folder / MANIFEST_NAME, _Manifest(sizes=sizes))


def listed_files(folder: Path) -> Iterator[tuple[str, int]]:
    """Yield the name of each file that the folder must have, and its least size. Without a manifest, there is none."""
    with contextlib.suppress(UserError, OSError):
        for name, size in _FORMAT.read(folder / MANIFEST_NAME).sizes.items():
            yield name, min(size, 1) if name.endswith(_EDITABLE) else size
