"""The history's SQLite file: opening and migrating it, its transactions, and its errors in words for the user.

In WAL mode a commit outlasts a killed process, and readers in other processes neither wait for a writer nor delay it.
"""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.migrations import migrate
from engine.chats import schema

T = TypeVar("T")
BUSY_TIMEOUT_S = 5.0  # how long a call waits for another process that holds the file
_ONE_TRY_S = 0.02


class DamagedError(UserError):
    """The file, or a record in it, cannot be read."""


class BusyError(UserError):
    """Another process holds the file. Nothing was changed, so the call can be made again."""


def while_busy(attempt: Callable[[], T]) -> T:
    """Repeat `attempt` for as long as another process holds the file, up to BUSY_TIMEOUT_S.

    The waiting is done here and not in SQLite, so that other threads can use the connection meanwhile.
    """
    deadline_s = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        try:
            return attempt()
        except BusyError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(_ONE_TRY_S)


class Database:
    """One connection, which threads use in turn. Without a `path`, the database is kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._file_number: int | None = None

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run a block as one transaction. It raises BusyError soon if the file is held, so use it in `while_busy`."""
        with self.lock, self._explaining():
            connection = self._connect()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with connection:
                yield connection

    def rebuild(self) -> None:
        """Write the file anew from its rows. SQLite leaves old copies of rows in the gaps of its pages."""
        with self.lock, self._explaining():
            self._connect().execute("VACUUM")

    def empty_log(self) -> None:
        """Move the write-ahead log into the file and empty it, as it still holds the pages of what was deleted."""
        with self.lock, self._explaining():
            is_held, *_ = self._connect().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_held:
            raise BusyError(f"Another program is reading {self.path}.")

    def close(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def set_aside(self) -> Path:
        """Rename a damaged file and return its new path. The next transaction starts a new file."""
        assert self.path
        self.close()
        stamp, copies = time.strftime("%Y%m%d-%H%M%S"), len(self.damaged_copies())
        aside = self.path.with_suffix(f".damaged-{stamp}-{copies + 1}{self.path.suffix}")
        try:
            self.path.rename(aside)
        except PermissionError as error:
            raise UserError(f"{self.path} is damaged, and in use. Close every DML Chat, then start one.") from error
        for suffix in "-wal", "-shm":
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{aside}{suffix}")
        return aside

    def damaged_copies(self) -> list[Path]:
        """Return the files that `set_aside` has left."""
        return sorted(self.path.parent.glob(f"{self.path.stem}.damaged-*{self.path.suffix}")) if self.path else []

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._file_number != self._current_file_number():  # set aside by another process
            self.close()
        if self._connection is None:
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(
                self.path or ":memory:", _ONE_TRY_S, isolation_level=None, check_same_thread=False
            )
            connection.text_factory = bytes.decode  # which raises a UnicodeDecodeError for a damaged text
            try:
                self._prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._connection, self._file_number = connection, self._current_file_number()
        return self._connection

    def _current_file_number(self) -> int | None:
        return self.path.stat().st_ino if self.path and self.path.exists() else None

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """Refuse a file that is newer or damaged before anything is written, and bring any other up to date."""
        rows = connection.execute("SELECT user_version, name FROM pragma_user_version LEFT JOIN sqlite_master")
        (version, *_), names = zip(*rows, strict=True)
        if version > len(schema.MIGRATIONS):
            raise TooNewError(self.path, version, len(schema.MIGRATIONS))
        if (version or any(names)) and not schema.TABLES.issubset(names):
            raise DamagedError("its tables are missing")
        connection.execute("PRAGMA secure_delete = ON")
        if version < len(schema.MIGRATIONS):
            connection.execute("PRAGMA journal_mode = WAL")
            migrate(connection, self.path, schema.MIGRATIONS)
        connection.execute("PRAGMA synchronous = NORMAL")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedError("a record in it cannot be read") from error
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise DamagedError(str(error)) from error
            if not isinstance(error, sqlite3.OperationalError):
                raise
            failure = f"The history {self.path} cannot be used: {error}."
            if code == sqlite3.SQLITE_BUSY:
                raise BusyError(f"{failure} Close the program that holds it, then try again.") from error
            is_full = code == sqlite3.SQLITE_FULL
            step = "Free some disk space" if is_full else "Check its permissions and the free disk space"
            raise UserError(f"{failure} {step}, then try again.") from error
