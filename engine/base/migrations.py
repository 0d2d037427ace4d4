"""Bring an SQLite file of an earlier release up to the present format, one numbered migration at a time.

The file's format is its `user_version`. Each migration runs in one transaction, after a backup of the file as it was,
so a failure or a kill leaves the file whole at the format before it.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from engine.base.errors import TooNewError
from engine.base.files import remove_leftovers, replacing

Migration = Callable[[sqlite3.Connection], object]


def backup_path(path: Path, version: int) -> Path:
    """Return where the copy of `path` at format `version` is kept."""
    return backup_folder(path) / f"{path.stem}.format-{version}{path.suffix}"


def backup_folder(path: Path) -> Path:
    return path.parent / "backups"


def backups_of(path: Path) -> list[Path]:
    """Return every backup of `path`."""
    return sorted(backup_folder(path).glob(f"{path.stem}.*{path.suffix}"))


def migrate(connection: sqlite3.Connection, path: Path | None, migrations: Sequence[Migration]) -> None:
    """Run the migrations that the file lacks. The first makes format 1 of an empty file, the second format 2, and on.

    `connection` must be in autocommit mode and the file in WAL mode. `path` is None for a database in memory.
    """
    was_empty = _version(connection, path, len(migrations)) == 0
    while _version(connection, path, len(migrations)) < len(migrations):
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            found = _version(connection, path, len(migrations))  # another process may have been quicker
            if path and not was_empty and found < len(migrations):
                _back_up(path, backup_path(path, found))
            # A new file takes them all at once, so that no other process finds it at an earlier format.
            for number in range(found, len(migrations))[: None if was_empty else 1]:
                migrations[number](connection)
                connection.execute(f"PRAGMA user_version = {number + 1}")


def _version(connection: sqlite3.Connection, path: Path | None, newest: int) -> int:
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise TooNewError(path, found, newest)
    return found


def _back_up(path: Path, target: Path) -> None:
    """Copy the file through a second connection, while the first holds the write lock and so keeps it still."""
    remove_leftovers(target)  # a half-made backup would keep chats that are deleted later
    with (
        replacing(target) as scratch,
        contextlib.closing(sqlite3.connect(path)) as source,
        contextlib.closing(sqlite3.connect(scratch)) as copy,
    ):
        source.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")  # so that the backup is one file
