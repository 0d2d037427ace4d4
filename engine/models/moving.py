"""Move the library to another folder, which may be on another drive.

The one step that moves it is the write to the settings. Before the copy begins, the settings list what it will make,
and afterwards they list the old homes. Whichever copy a kill leaves over is therefore known, and is swept.
"""

import contextlib
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from engine.base.errors import UserError
from engine.base.files import delete, flush_all, link
from engine.base.progress import Progress, Reporter
from engine.base.settings import SettingsFile
from engine.base.staging import PARTIAL
from engine.base.units import format_bytes
from engine.models.entries import homes_in, read_model, write_entry
from engine.models.library import Library
from engine.models.place import MARKER_NAME

_CHUNK_BYTES = 8 * 2**20
_SUBFOLDER = "dmlchat-models"  # the library deletes its own subfolders, so it never shares a folder with other files


def move_library(library: Library, settings: SettingsFile, folder: Path, report: Reporter) -> Path:
    """Move the library to `folder`, or to a subfolder if that has other content, and return its new place."""
    with library.staging.alone(report) as root:
        _delete_leftovers(library, settings)
        target = _target(folder, root)
        parts = [*homes_in(root), *root.glob(PARTIAL)]
        earlier = settings.values.library_leftovers
        _save(settings, library_leftovers=[*earlier, *(str(target / part.name) for part in parts)])
        try:
            _copy(parts, target, report)
            _rebase_entries(target, {part.resolve(): target.resolve() / part.name for part in parts})
            _switch(settings, target, library_leftovers=[*earlier, *map(str, parts), str(root / MARKER_NAME)])
        finally:
            _delete_leftovers(library, settings)
    return target


def use_library_at(library: Library, settings: SettingsFile, folder: Path) -> Path:
    """Make `folder` the library as it is, without moving any model. This is for a drive that has another path now."""
    target = folder.expanduser().absolute()
    if not (target / MARKER_NAME).exists() and not homes_in(target) and any(target.glob("[!.]*")):
        target /= _SUBFOLDER
    with library.staging.unless_guarded() as is_free:
        if not is_free:
            raise UserError("Another DML Chat is changing the library. Wait for it, then try again.")
        target.mkdir(parents=True, exist_ok=True)
        _switch(settings, target, library_leftovers=[])
    return target


def sweep_library(library: Library, settings: SettingsFile) -> None:
    """Delete what killed jobs and moves have left. This never waits for another process, and never fails."""
    library.staging.sweep()
    if settings.values.library_leftovers:
        with contextlib.suppress(OSError), library.staging.unless_guarded() as is_free:
            if is_free:
                _delete_leftovers(library, settings)


def _target(folder: Path, root: Path) -> Path:
    target = folder.expanduser().absolute()
    if any(target.glob("[!.]*")) and target.resolve() != root.resolve():
        target /= _SUBFOLDER
    if target.resolve().is_relative_to(root.resolve()):
        raise UserError(f"{target} is the library's own folder, or inside it. Choose another one.")
    if any(target.glob("[!.]*")):
        raise UserError(f"{target} is not empty. Choose an empty folder, or add --no-copy to use the library in it.")
    return target


def _switch(settings: SettingsFile, target: Path, **changes: object) -> None:
    (target / MARKER_NAME).touch()
    flush_all(target / MARKER_NAME)
    _save(settings, library=str(target), marked_library=str(target), **changes)


def _save(settings: SettingsFile, **changes: object) -> None:
    settings.commit(**changes)
    if not settings.is_writable:
        raise UserError(settings.problem)


def _delete_leftovers(library: Library, settings: SettingsFile) -> None:
    """Delete the copies that a move left over. The caller holds the guard, so no move is making them now."""
    settings.refresh(always=True)
    if library.place.problem or not settings.values.library_leftovers:
        return  # while the library's drive is away, they may be the only copies
    remaining = []
    for path in map(Path, settings.values.library_leftovers):
        if path.parent.resolve() != library.root.resolve():
            delete(path)
            # Windows keeps the files of a loaded model, and an unplugged drive may come back.
            remaining += [str(path)] if os.path.lexists(path) or not path.parent.exists() else []
    with contextlib.suppress(OSError):
        settings.commit(library_leftovers=remaining)


def _copy(parts: list[Path], target: Path, report: Reporter) -> None:
    """Copy folders into `target`. Files that are hard links of each other stay so, and one disk needs no copies."""
    target.mkdir(parents=True, exist_ok=True)
    files = [file for part in parts for file in part.rglob("*") if file.is_file() and not file.is_symlink()]
    total = sum({_identity(file): file.stat().st_size for file in files}.values())
    copied: dict[object, Path] = {}
    done = 0

    def copy_file(source: Path, copy: Path) -> None:
        nonlocal done
        if not link(copied.get(_identity(source), source), copy):
            if total - done > (free := shutil.disk_usage(target).free):
                needs = f"The library needs {format_bytes(total - done)}, and {target} has {format_bytes(free)} free"
                raise UserError(f"{needs}. Free some space, or choose another drive. Nothing was moved.")
            with source.open("rb") as reader, copy.open("wb") as writer:
                while chunk := reader.read(_CHUNK_BYTES):
                    writer.write(chunk)
                    report(Progress("Moving the library", min(total, done + writer.tell()), total, "bytes"))
        done += 0 if _identity(source) in copied else source.stat().st_size
        copied[_identity(source)] = copy

    def copy_folder(source: Path, copy: Path) -> None:
        copy.mkdir(exist_ok=True)
        for path in source.iterdir():
            if path.is_symlink():
                (copy / path.name).symlink_to(path.readlink())
            else:
                (copy_folder if path.is_dir() else copy_file)(path, copy / path.name)

    for part in parts:
        report(Progress("Moving the library", done, total, "bytes"))
        copy_folder(part, target / part.name)
    flush_all(target)
    report(Progress("Moving the library", total, total, "bytes"))  # the last moment at which Cancel is heeded


def _identity(file: Path) -> object:
    status = file.stat()
    return (status.st_dev, status.st_ino) if status.st_nlink > 1 else file


def _rebase_entries(root: Path, moved: dict[Path, Path]) -> None:
    """Correct the entries that use a folder inside another model's home, which has moved too."""

    def rebased(text: str) -> str:
        old = next((old for old in moved if Path(text).is_relative_to(old)), None)
        return str(moved[old] / Path(text).relative_to(old)) if old else text

    for home in homes_in(root):
        with contextlib.suppress(UserError):
            entry = read_model(home).entry
            now = replace(
                entry, folder=rebased(entry.folder), checkpoint=entry.checkpoint and rebased(entry.checkpoint)
            )
            if now != entry:
                write_entry(home, now)
