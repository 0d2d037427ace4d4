"""Write to a path that the user chose, such as the value of --out.

Unlike our own files, it may be a link, a pipe or a file with its own permissions, and it stays what it is.
"""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from engine.base import paths
from engine.base.errors import UserError
from engine.base.files import replacing, to_json

# What the app keeps in its data folder. A history's journal and its damaged copies begin with its name.
_OWN_DATA = (
    "history.sqlite*",
    "settings.json",
    "last-run.json",
    "last-matrix.json",
    "last-findings.json",
    "verdicts.json",
    "hub-token.json",
    "server-key.json",
    "collections.json",
    "tools.json",
)
_OWN_FOLDERS = ("adapters", "backups", "collections", "models", "runtimes")


@contextlib.contextmanager
def destination(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream to write the content of `path` to. If the block fails, a file that was there is unchanged."""
    refuse_own_data(path)
    if not path.exists():
        with replacing(path.resolve()) as scratch, scratch.open("wb") as stream:  # a link may point to a new file
            yield stream
    elif not path.is_file():
        with path.open("wb") as stream:
            yield stream
    elif _can_be_replaced(path):
        with replacing(path) as scratch, scratch.open("wb") as stream:
            shutil.copymode(path, scratch)
            yield stream
    else:
        with tempfile.TemporaryFile("w+b") as spool:
            yield spool  # type: ignore[misc, unused-ignore]  # on Windows it is a wrapper around a stream
            spool.seek(0)
            with path.open("wb") as stream:
                shutil.copyfileobj(spool, stream)


def save_json(path: Path, value: Any) -> None:
    with destination(path) as stream:
        stream.write(to_json(value))


def require_destination(path: Path) -> None:
    """Raise a UserError if it is clear already that `path` cannot be written."""
    refuse_own_data(path)
    nearest = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path.absolute() and not nearest.is_dir()):
        raise UserError(f"{path} cannot be written, because of {nearest}. Choose another file.")


def refuse_own_data(path: Path) -> None:
    """Raise a UserError if writing to `path` would destroy something that the app keeps."""
    home = paths.home()
    is_own = any(path.resolve().is_relative_to((home / folder).resolve()) for folder in _OWN_FOLDERS)
    for pattern in _OWN_DATA:
        is_own |= path.resolve().parent == home.resolve() and path.resolve().match(pattern)
        is_own |= path.exists() and any(own.exists() and own.samefile(path) for own in home.glob(pattern))
    if is_own:
        raise UserError(f"{path} is part of DML Chat's own data, which would be lost. Choose another file.")


def _can_be_replaced(path: Path) -> bool:
    """Return whether a new file of the same mode would be just like this one. A rename is safer than writing over."""
    if sys.platform == "win32":
        return False  # a new file would not have the same access control list
    found = path.lstat()
    is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
    is_ours = (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
    return is_plain and is_ours and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
