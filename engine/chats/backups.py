"""The history's rotating backups. Each is a whole history that was checked to be sound. A higher number is newer.

Whoever makes, edits or restores a backup holds the history's lock, so none is made of a chat that is being deleted.
"""

import contextlib
import os
import shutil
import sqlite3
import time
from pathlib import Path

from engine.base.errors import UserError
from engine.base.migrations import back_up, backup_folder, backups_of
from engine.base.units import format_bytes
from engine.chats.connection import log_of, size_of
from engine.chats.erasing import erase_from_backup
from engine.chats.soundness import require_sound_rows

SMALL_BYTES = 32 * 2**20  # up to this size, a backup is made too quickly to be noticed
_KEPT_OF_SMALL, _KEPT_OF_LARGE = 3, 2
_DAY_S = 24 * 60 * 60
_GROWTH = 1.25  # a large history that has grown this much, as by an import, does not wait for the next day


def newest_first(path: Path) -> list[Path]:
    """Return all backups of the history `path`: the rotating ones, and then those from before a migration."""
    return [*_rotating(path).values(), *reversed(backups_of(path))]


def is_large(path: Path) -> bool:
    return size_of(path) > SMALL_BYTES


def is_due(path: Path, *, is_changed: bool) -> bool:
    """Return whether it is time for a backup. `is_changed` says that this process has changed the history."""
    if not (backups := newest_first(path)):
        return True
    newest = backups[0].stat()
    changed_at_s = max((file.stat().st_mtime for file in (path, log_of(path)) if size_of(file)), default=0)
    if not is_changed and changed_at_s <= newest.st_mtime:
        return False
    return not is_large(path) or abs(time.time() - newest.st_mtime) > _DAY_S or size_of(path) > _GROWTH * newest.st_size


def make(path: Path) -> None:
    """Add a backup and drop the oldest. If the history is damaged, an error is raised and every backup stays."""
    _remove_unfinished(path)
    if shutil.disk_usage(path.parent).free < (needed := 2 * size_of(path)):  # leave room for the chats themselves
        raise UserError(f"That needs {format_bytes(needed)} of free disk space.")
    number = max(_rotating(path), default=0) + 1
    back_up(path, backup_folder(path) / f"{path.stem}-{number}{path.suffix}", require_sound_rows)
    for old in list(_rotating(path).values())[_KEPT_OF_LARGE if is_large(path) else _KEPT_OF_SMALL :]:
        _remove(old)


def erase(path: Path, chat_id: str) -> list[str]:
    """Take a chat out of every backup, and return a warning for each that may still hold it.

    A rotating backup that cannot be edited, as on a full disk, is removed, so the chat can never come back from it.
    """
    _remove_unfinished(path)
    warnings = []
    for backup in newest_first(path):
        made = backup.stat()
        try:
            erase_from_backup(backup, chat_id)
            os.utime(backup, ns=(made.st_atime_ns, made.st_mtime_ns))  # which says when the next one is due
        except (sqlite3.DatabaseError, OSError) as error:
            if backup not in backups_of(path):
                _remove(backup)
            if backup.exists():
                warnings.append(f"The backup {backup} may still hold this chat ({error}). You can delete that file.")
    return warnings


def _rotating(path: Path) -> dict[int, Path]:
    """Return the rotating backups by their numbers, the newest first."""
    found = {file.stem.rpartition("-")[2]: file for file in backup_folder(path).glob(f"{path.stem}-*{path.suffix}")}
    return dict(sorted(((int(number), file) for number, file in found.items() if number.isdecimal()), reverse=True))


def _remove_unfinished(path: Path) -> None:
    for leftover in backup_folder(path).glob(f".{path.stem}-*.tmp*"):
        _remove(leftover)


def _remove(backup: Path) -> None:
    for file in backup, Path(f"{backup}-journal"):
        with contextlib.suppress(OSError):
            file.unlink()
