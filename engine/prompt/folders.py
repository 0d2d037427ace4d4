"""List the files of a user's folder that are worth reading."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from engine.base import paths
from engine.base.errors import UserError
from engine.prompt.attachments import MOST_ATTACHMENTS, has_image_name

_BELONG_TO_PROGRAMS = {"node_modules", "__pycache__", "venv", "thumbs.db", "desktop.ini", "$recycle.bin", "__macosx"}


def files_in(folder: Path, on_error: list[OSError] | None = None) -> Iterator[os.DirEntry[str]]:
    """Yield the files at any depth, in order. Links, hidden files and the app's own data folder are passed over.

    A folder below that cannot be opened is added to `on_error`.
    """
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder, or its drive is not connected. Check the path.")
    waiting, home = [str(folder)], paths.home().resolve()
    while waiting:
        try:
            entries = sorted(os.scandir(place := waiting.pop()), key=lambda entry: entry.name)
        except OSError as error:
            if on_error is None or place == str(folder):
                raise
            on_error.append(error)
            continue
        wanted = [entry for entry in entries if not _is_hidden(entry.name)]
        yield from (entry for entry in wanted if entry.is_file(follow_symlinks=False))
        below = (entry.path for entry in reversed(wanted) if _is_real_folder(entry))
        waiting += [path for path in below if Path(path).resolve() != home]


def files_to_attach(folder: Path) -> list[Path] | None:
    """Return the files of a folder apart from its images, or None if they are too many for one message."""
    documents = (path for entry in files_in(folder, []) if not has_image_name(path := Path(entry.path)))
    if not (found := list(itertools.islice(documents, MOST_ATTACHMENTS + 1))):
        raise UserError(f"{folder} holds no documents. If it holds images, attach those one by one.")
    return found if len(found) <= MOST_ATTACHMENTS else None


def _is_hidden(name: str) -> bool:
    """Return whether a name is hidden or a program's own, like the ~$ file that Office keeps beside a document."""
    return name.startswith((".", "~$")) or name.lower() in _BELONG_TO_PROGRAMS


def _is_real_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry is a folder and no link. Python does not count a Windows junction as a link."""
    junction_tag = 0xA0000003
    is_folder = entry.is_dir(follow_symlinks=False)
    return is_folder and getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0) != junction_tag
