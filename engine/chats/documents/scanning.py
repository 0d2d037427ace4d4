"""Bring the index of a folder up to date with the files in it."""

import contextlib
import itertools
from pathlib import Path

from engine.base.errors import UserError, describe
from engine.base.progress import Progress, Reporter
from engine.chats.documents.index import Index
from engine.prompt.attachments import read_document
from engine.prompt.documents.isolation import DocumentReader
from engine.prompt.folders import files_in

MOST_FILES = 20_000
_TRY_AGAIN = ""  # the stamp of a file that could not be opened, as when another program has locked it


def stamps_in(folder: Path, unopened: list[OSError]) -> dict[str, str]:
    """Return the size and the time of change of each file, or raise a UserError if there are too many."""
    entries = list(itertools.islice(files_in(folder, unopened), MOST_FILES + 1))
    if len(entries) > MOST_FILES:
        raise UserError(f"{folder} holds over {MOST_FILES:,} files, the limit of a collection. Choose a folder in it.")
    stamps = {}
    for entry in entries:
        with contextlib.suppress(OSError):  # it was deleted meanwhile
            stamps[entry.path] = f"{entry.stat().st_size} {entry.stat().st_mtime_ns}"
    return stamps


def scan(folder: Path, index: Index, report: Reporter) -> None:
    """Read the files that are new or changed, and forget those that are gone. Each is stored as soon as it is read."""
    unopened: list[OSError] = []
    present = {_storable(path): (path, stamp) for path, stamp in stamps_in(folder, unopened).items()}
    known = index.stamps()
    if gone := [name for name in known if name not in present]:
        index.remove(gone)
    for error in unopened:
        index.put(_storable(error.filename), _TRY_AGAIN, [], _storable(describe(error)))
    changed = [name for name, (_, stamp) in present.items() if known.get(name) != stamp]
    with DocumentReader() as reader:
        for done, name in enumerate(changed):
            report(Progress("Reading the files", done, len(changed)))
            path, stamp = present[name]
            try:
                pages, problem = read_document(Path(path), reader).pages, None
            except (UserError, OSError) as error:
                pages, problem = [], _storable(describe(error))
                stamp = _TRY_AGAIN if isinstance(error, OSError) else stamp
            index.put(name, stamp, pages, problem)


def _storable(text: str) -> str:
    """Spell out the bytes of a file's name that are not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
