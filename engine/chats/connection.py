"""Open a history's SQLite file, and put SQLite's errors into words for the user."""

import contextlib
import os
import sqlite3
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.migrations import migrate
from engine.base.sqlite import Connection
from engine.chats import schema

ONE_TRY_S = 0.02
# SQLite gives these no error code of their own, though only damage causes them in a file of ours.
_DAMAGE_MESSAGES = ("unsupported file format", "invalid fts5 file format", "vtable constructor failed", "no such ")


class DamagedError(UserError):
    """The file, or a record in it, cannot be read. The message is only the cause, such as "its file is empty"."""


class BusyError(UserError):
    """Another process holds the file. Nothing was changed, so the call can be made again."""


class ReadOnlyError(UserError):
    """The file or its folder cannot be written to."""


def connect(path: Path | None, access: str = "mode=rw", timeout_s: float = ONE_TRY_S) -> sqlite3.Connection:
    """Connect to a file as it is, or to a new database in memory. `access` is a parameter of SQLite's file URIs."""
    uri = f"file:{urllib.parse.quote(os.fsencode(path), safe='')}?{access}" if path else ":memory:"
    connection = sqlite3.connect(
        uri, timeout_s, isolation_level=None, factory=Connection, check_same_thread=False, uri=True
    )
    connection.text_factory = bytes.decode  # which raises a UnicodeDecodeError for a damaged text
    return connection


def open_history_file(path: Path | None, access: str = "mode=rw") -> sqlite3.Connection:
    """Connect to a history and bring it up to date. One that is newer or damaged is refused before any change.

    Only "mode=rwc" makes a new history of a missing or empty file.
    """
    connection = connect(path, access)
    try:
        rows = connection.execute("SELECT user_version, name FROM pragma_user_version LEFT JOIN sqlite_master")
        (version, *_), names = zip(*rows, strict=True)
        if version > len(schema.MIGRATIONS):
            raise TooNewError(path, version, len(schema.MIGRATIONS))
        is_new = (path is None or access == "mode=rwc") and not version and not any(names)
        if not is_new and (version < 0 or not schema.TABLES.issubset(names)):
            raise DamagedError("its tables are missing")
        if version < len(schema.MIGRATIONS) and access == "immutable=1":
            raise ReadOnlyError(f"The history {path} is read-only, so it cannot be brought up to date.")
        connection.execute("PRAGMA secure_delete = ON")
        if version < len(schema.MIGRATIONS):
            connection.execute("PRAGMA journal_mode = WAL")
            migrate(connection, path, schema.MIGRATIONS)
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def log_of(path: Path) -> Path:
    """Return the path of a file's write-ahead log, which holds its latest changes."""
    return Path(f"{path}-wal")


def size_of(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it is missing."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def explaining(path: Path | None) -> Iterator[None]:
    """Turn the errors of a block that uses the history `path` into UserErrors."""
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError("a record in it cannot be read") from error
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        is_unreadable = code == sqlite3.SQLITE_ERROR and str(error).startswith(_DAMAGE_MESSAGES)
        if is_unreadable or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise DamagedError("a part of its file cannot be read") from error
        if not isinstance(error, sqlite3.OperationalError):
            raise
        failure = f"The history {path} cannot be used: {error}."
        if code == sqlite3.SQLITE_BUSY:
            raise BusyError(f"{failure} Close the program that holds it, then try again.") from error
        if code == sqlite3.SQLITE_FULL:
            raise UserError(f"{failure} Free some disk space, then try again.") from error
        kind = ReadOnlyError if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN) else UserError
        raise kind(f"{failure} Check its permissions and the free disk space, then try again.") from error
