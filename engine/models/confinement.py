"""Keep the files that a model or an adapter names inside its own folder.

A model may be a stranger's. If it could name any path, its reply or a report could reveal one of the user's files, and
on Windows a network path would send the user's credentials to that server.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import msgspec

from engine.base.errors import UserError
from engine.base.files import read_json

# Windows gives each of these a meaning of its own: a data stream, a wildcard, a device, or a parent folder.
_NOT_A_PLAIN_NAME = re.compile(r"(?i)[\x00-\x1f\ud800-\udfff:*?<>|]|^(con|prn|aux|nul|com\d|lpt\d) *(\.|$)|^\.[. ]+$")


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def way_out(folder: Path, name: str, within: Path | str = "") -> str | None:
    """Return how the file `name` leaves `folder`, as the end of a sentence, or None if it stays inside.

    `name` is relative to the subfolder `within`. Windows' rules apply on every system, and the disk is asked only about
    a name that passes them.
    """
    spelled = PureWindowsPath(name)
    if spelled.anchor or any(map(_NOT_A_PLAIN_NAME.search, spelled.parts)):
        return "is not a path inside its folder"
    real, root = Path(os.path.realpath(folder / within / name)), Path(os.path.realpath(folder))
    if any(real.is_relative_to(place) for place in (root, *_blob_folders(root))):
        return None
    return "is a link to a file outside its folder"


def require_inside(folder: Path, names: Iterable[str]) -> None:
    """Raise a UserError if any of these files leaves `folder`."""
    for name in names:
        if how := way_out(folder, name):
            raise UserError(
                f"{folder} uses the file {shown(name)}, which {how}, so it is not read. "
                "If you trust it, put the file itself into the folder."
            )


def indexed_shards(folder: Path) -> set[str]:
    """Return the files that the safetensors indexes of a checkpoint or an adapter name as its shards."""
    shards: set[str] = set()
    for index in folder.glob("*.safetensors.index*.json"):
        require_inside(folder, [index.name])
        with contextlib.suppress(UserError):  # shards are found by their names, so a damaged index does no harm
            shards.update(read_json(index, _Index).weight_map.values())
    return shards


def shown(text: str) -> str:
    """Return a name from a model's files as it can stand in a message: short, and without control characters."""
    return "".join(character if character.isprintable() else "?" for character in text[:200])


def _blob_folders(root: Path) -> list[Path]:
    """Return where a cache may keep the content of the files in `root`, which are then links.

    Hugging Face's cache has a folder "blobs" beside each repository's "snapshots", and one that the repositories share.
    """
    beside = [root, *(parent for parent in root.parents if parent.name == "snapshots" or parent.name[:8] == "models--")]
    return [folder.parent / "blobs" for folder in beside]
