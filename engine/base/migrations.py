"""Bring an SQLite file of an earlier release up to the present format, one numbered migration at a time.

The file's format is its `user_version`. The file is backed up once, as it was found. Each migration then runs in one
transaction, so a failure or a kill leaves the file whole at the format before it.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from engine.base.errors import TooNewError
from engine.base.files import remove_leftovers, replacing
from engine.base.sqlite import Connection

Migration = Callable[[sqlite3.Connection], object]


def backup_path(path: Path, version: int) -> Path:
    """Return where the copy of `path` at format `version` is kept."""
    return backup_folder(path) / f"{path.stem}.format-{version}{path.suffix}"


def backup_folder(path: Path) -> Path:
    return path.parent / "backups"


def backups_of(path: Path) -> list[Path]:
    """Return the backups that migrations have made of `path`."""
    return sorted(backup_folder(path).glob(f"{path.stem}.*{path.suffix}"))


def migrate(connection: sqlite3.Connection, path: Path | None, migrations: Sequence[Migration]) -> None:
    """Run the migrations that the file lacks. The first makes format 1 of an empty file, the second format 2, and on.

    `connection` must be in autocommit mode and the file in WAL mode. `path` is None for a database in memory.
    """
    first_found = _version(connection, path, len(migrations))
    was_empty = first_found == 0
    while _version(connection, path, len(migrations)) < len(migrations):
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            found = _version(connection, path, len(migrations))  # another process may have been quicker
            if path and not was_empty and found == first_found:
                back_up(path, backup_path(path, found))  # the write lock keeps the file as it is meanwhile
            # A new file takes them all at once, so that no other process finds it at an earlier format.
            for number in range(found, len(migrations))[: None if was_empty else 1]:
                migrations[number](connection)
                connection.execute(f"PRAGMA user_version = {number + 1}")


def _version(connection: sqlite3.Connection, path: Path | None, newest: int) -> int:
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise TooNewError(path, found, newest)
    return found


def back_up(path: Path, target: Path, check: Callable[[sqlite3.Connection], object] = lambda _: None) -> None:
    """Copy the file, as its last commit left it, to `target`. `check` gets the copy, and may raise an error.

    A damaged file raises SQLite's error for damage, so a sound backup is never replaced by a copy of it.
    """
    remove_leftovers(target)  # a half-made backup would keep chats that are deleted later
    with replacing(target) as scratch:
        scratch.touch(path.stat().st_mode & 0o777 | 0o600)  # the backup of a private file is private
        with (
            contextlib.closing(sqlite3.connect(path)) as source,
            contextlib.closing(sqlite3.connect(scratch, factory=Connection)) as copy,
        ):
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # so that the backup is one file
            copy.text_factory = bytes.decode
            if (found := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                error = sqlite3.DatabaseError(found)
                error.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
                raise error
            check(copy)
