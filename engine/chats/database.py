"""The SQLite file: its schema and version, its transactions, and its errors in the user's words.

In WAL mode a commit outlasts a killed process, and readers in other processes neither wait nor hold up a writer.
"""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.files import TooNewError

HISTORY_VERSION = 1
_BUSY_TIMEOUT_S = 5.0
_SCHEMA = (
    """CREATE TABLE chats (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, title TEXT NOT NULL, created REAL NOT NULL,
        updated REAL NOT NULL, pinned INTEGER NOT NULL, settings TEXT NOT NULL, leaf TEXT)""",
    "CREATE INDEX chats_in_order ON chats (pinned, updated)",
    # `writer` is the process that has yet to finish the turn.
    """CREATE TABLE turns (
        number INTEGER PRIMARY KEY, chat TEXT NOT NULL, id TEXT NOT NULL, writer TEXT, json TEXT NOT NULL,
        UNIQUE (chat, id))""",
    "CREATE INDEX unfinished_turns ON turns (writer) WHERE writer IS NOT NULL",
    "CREATE TABLE notes (kind TEXT NOT NULL, name TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, name))",
    # Each row has the number of its chat or its turn.
    "CREATE VIRTUAL TABLE title_words USING fts5 (words, tokenize = ascii, columnsize = 0)",
    "CREATE VIRTUAL TABLE turn_words USING fts5 (words, tokenize = ascii, columnsize = 0, prefix = '1 2 3')",
)
_TABLES = {"chats", "turns", "notes", "title_words", "turn_words"}


class DamagedError(UserError):
    pass


class Database:
    """One connection, which threads take turns at. Without a `path`, it lasts only as long as the process."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._file_number: int | None = None

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self.lock, self._explaining():
            connection = self._connect()
            # Taking the write lock at the start waits for it; taking it after a read could only fail.
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with connection:
                yield connection

    def close(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def set_aside(self) -> Path:
        """Rename the file, so that the next transaction starts a new one."""
        assert self.path
        self.close()
        stamp, copies = time.strftime("%Y%m%d-%H%M%S"), len(list(self.path.parent.glob(f"{self.path.stem}.damaged-*")))
        aside = self.path.with_suffix(f".damaged-{stamp}-{copies + 1}{self.path.suffix}")
        try:
            self.path.rename(aside)
        except PermissionError as error:
            raise UserError(f"{self.path} is damaged, and in use. Close every DML Chat, then start one.") from error
        for suffix in "-wal", "-shm":
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(f"{aside}{suffix}")
        return aside

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._file_number != self._current_file_number():  # set aside by another process
            self.close()
        if self._connection is None:
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(
                self.path or ":memory:", _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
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
        if self._is_new(connection):
            _switch_to_wal(connection)
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                if self._is_new(connection):  # another process may have been quicker
                    for statement in *_SCHEMA, f"PRAGMA user_version = {HISTORY_VERSION}":
                        connection.execute(statement)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        rows = connection.execute("SELECT user_version, name FROM pragma_user_version LEFT JOIN sqlite_master")
        versions, names = zip(*rows, strict=True)
        if versions[0] > HISTORY_VERSION:
            raise TooNewError(
                f"A newer DML Chat saved {self.path} (format {versions[0]}; this version reads up to "
                f"{HISTORY_VERSION}). Update DML Chat to open it. Your history is unchanged."
            )
        if any(names) and not _TABLES.issubset(names):
            raise DamagedError("its tables are missing")
        return not any(names)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedError("a record in it cannot be read") from error
        except sqlite3.DatabaseError as error:
            code = _code(error)
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise DamagedError(str(error)) from error
            if not isinstance(error, sqlite3.OperationalError):
                raise
            step = {
                sqlite3.SQLITE_FULL: "Free some disk space",
                sqlite3.SQLITE_BUSY: "Close the program that holds it",
            }.get(code, "Check its permissions and the free disk space")
            raise UserError(f"The history {self.path} cannot be used: {error}. {step}, then try again.") from error


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock, so two processes that both start a new file would fail."""
    deadline_s = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline_s:
                raise
            time.sleep(0.01)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
