"""The history's SQLite file while it is in use: its transactions, and when it is made, rescued and backed up.

In WAL mode a commit outlasts a killed process, and readers in other processes neither wait for a writer nor delay it.
"""

import contextlib
import errno
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from engine.base.errors import UserError, describe
from engine.base.files import remove_leftovers, replacing
from engine.base.progress import Progress
from engine.chats import backups, rescue
from engine.chats.connection import (
    ONE_TRY_S,
    BusyError,
    DamagedError,
    ReadOnlyError,
    explaining,
    log_of,
    open_history_file,
    size_of,
)

T = TypeVar("T")
ProgressListener = Callable[[Progress | None], object]  # None says that the task is over
BUSY_TIMEOUT_S = 5.0  # how long a call waits for another process that holds the file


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
            time.sleep(ONE_TRY_S)


class Database:
    """One connection, which threads use in turn. Without a `path`, the database is kept in memory.

    A read-only history is read in place if it can be. One that has a write-ahead log, an earlier format or damage has
    to be changed before it can be read, so it is copied to a temporary folder.
    """

    def __init__(self, path: Path | None, on_problem: Callable[[str], object], on_progress: ProgressListener) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.is_read_only = False
        self._on_problem, self._on_progress = on_problem, on_progress
        self._connection: sqlite3.Connection | None = None
        self._file_number: int | None = None  # of the file that was opened last
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        self._may_change_copy = self._is_changed = self._is_closing = False

    def run(self, work: Callable[[sqlite3.Connection], T], *, write: bool) -> T:
        """Do `work` in one transaction. If the file turns out to be damaged, it is rescued and the work done again."""
        with self.lock:
            try:
                with self.transaction(write=write) as db:
                    return work(db)
            except DamagedError as error:
                self._mark_damaged(str(error), self._file_number)
            with self.transaction(write=write) as db:
                return work(db)

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run a block as one transaction. It raises BusyError soon if the file is held, so use it in `while_busy`."""
        with self.lock, explaining(self.path):
            connection = self._connect()
            if write and not self._may_change_copy:
                self.require_writable()
            changes = connection.total_changes
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with connection:
                yield connection
            self._is_changed |= connection.total_changes != changes

    def require_writable(self) -> None:
        if self.is_read_only:
            raise ReadOnlyError(
                f"The history {self.path} is read-only, so it cannot be changed. "
                "Make the file and its folder writable, or set DMLCHAT_HOME to a copy of that folder."
            )

    def accept_unsaved_changes(self) -> None:
        """Let a read-only history be changed in a temporary copy, which is deleted on closing."""
        with self.lock:
            self._use_copy()
            self._may_change_copy = True

    def rebuild(self) -> None:
        """Write the file anew from its rows. SQLite leaves old copies of rows in the gaps of its pages."""
        with self.lock, explaining(self.path):
            self._connect().execute("VACUUM")

    def empty_log(self) -> None:
        """Move the write-ahead log into the file and empty it, as it still holds the pages of what was deleted."""
        with self.lock, explaining(self.path):
            is_held, *_ = self._connect().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_held:
            raise BusyError(f"Another program is reading {self.path}.")

    def back_up(self) -> None:
        """Make a backup if one is due. Other threads can use the history meanwhile."""
        path, file_number = self.path, _number_of(self.path)
        if not path or self.is_read_only or file_number is None or file_number != self._file_number:
            return
        try:
            if not rescue.is_pending(path) and backups.is_due(path, is_changed=self._is_changed):
                with self._locked(path), explaining(path):
                    if backups.is_large(path):
                        self._report(Progress("Backing up the history"))
                    if not rescue.is_pending(path) and size_of(path):
                        self._is_changed = False
                        backups.make(path)
        except DamagedError as error:
            with contextlib.suppress(UserError, OSError):
                self._mark_damaged(str(error), file_number)
        except (UserError, OSError) as error:
            self._on_problem(f"The history could not be backed up. {describe(error)}")

    def erase_from_backups(self, chat_id: str) -> list[str]:
        """Take a chat out of every backup, and return a warning for each that may still hold it."""
        if not self.path:
            return []
        with self._locked(self.path):
            return backups.erase(self.path, chat_id)

    def close(self) -> None:
        """Close the file and back it up. A rescue on another thread is stopped, and resumes at the next use."""
        self._is_closing = True
        with self.lock:
            self._is_closing, was_open = False, self._connection is not None
            self._disconnect()
            if self._copy:
                self._copy.cleanup()
                self._copy = None
            if was_open:
                self.back_up()

    @property
    def _file(self) -> Path | None:
        """The file that is used: the history itself, or its temporary copy."""
        return Path(self._copy.name, self.path.name) if self._copy and self.path else self.path

    def _connect(self) -> sqlite3.Connection:
        file = self._file
        if file and (rescue.is_pending(file) or not size_of(file) or _number_of(file) != self._file_number):
            self._disconnect()
        if self._connection is None:
            self._connection = self._open(file) if file else open_history_file(None)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _open(self, file: Path) -> sqlite3.Connection:
        if self._copy:
            return self._open_writable(file)
        self.is_read_only = any(each.exists() and not os.access(each, os.W_OK) for each in (file, file.parent))
        if not self.is_read_only:
            try:
                with explaining(file):
                    return self._open_writable(file)
            except (ReadOnlyError, OSError) as error:  # as on Windows, where os.access does not read the permissions
                if isinstance(error, UserError) and (rescue.is_pending(file) or _number_of(file) != self._file_number):
                    return self._open_writable(file)  # another process has just set it aside
                if not size_of(file) or (isinstance(error, OSError) and error.errno not in (errno.EACCES, errno.EROFS)):
                    raise
                self.is_read_only = True
        self._file_number = _number_of(file)
        if size_of(file) and not size_of(log_of(file)) and not rescue.is_pending(file):
            with contextlib.suppress(ReadOnlyError), explaining(file):
                return open_history_file(file, "immutable=1")
        return self._open_writable(self._use_copy())

    def _open_writable(self, file: Path) -> sqlite3.Connection:
        """Open a file, once it is made or rescued. SQLite must never see it empty, or it deletes the log beside it."""
        assert self.path
        if rescue.is_pending(file) or not size_of(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            with self._locked(file):
                backed_up = backups.newest_first(self.path)
                if not size_of(file) and (file.exists() or backed_up or size_of(log_of(file))):
                    rescue.begin(file, "its file was empty" if file.exists() else "its file was missing")
                if rescue.is_pending(file):
                    rescue.finish(file, backed_up, self._report, self._tell_of_rescue)
                    self._is_changed = True
                elif not file.exists():
                    remove_leftovers(file)
                    with replacing(file) as scratch:
                        open_history_file(scratch, "mode=rwc").close()
        self._file_number = _number_of(file)
        return open_history_file(file)

    def _use_copy(self) -> Path:
        """Switch to a temporary copy of a read-only history, and return its path."""
        assert self.path
        if not self._copy:
            self._disconnect()
            copy = tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True)
            source = rescue.damaged_copies(self.path)[-1:] if rescue.is_pending(self.path) else []
            original = source[0] if source and not self.path.exists() else self.path
            target = Path(copy.name, self.path.name)
            for old, new in (original, target), (log_of(original), log_of(target)):
                if old.exists():
                    shutil.copyfile(old, new)
            self._copy = copy
        return Path(self._copy.name, self.path.name)

    def _mark_damaged(self, cause: str, file_number: int | None) -> None:
        """Have the next transaction rescue the file, unless another process has replaced it meanwhile."""
        with self.lock:
            self._disconnect()
            if not (file := self._use_copy() if self.is_read_only else self._file):
                raise DamagedError(cause)
        with self._locked(file):
            if self._copy or _number_of(file) == file_number:
                rescue.begin(file, cause)

    @contextlib.contextmanager
    def _locked(self, file: Path) -> Iterator[None]:
        try:
            with rescue.locked(file, self._report):
                yield
        finally:
            self._on_progress(None)

    def _report(self, progress: Progress) -> None:
        if self._is_closing:
            raise UserError("DML Chat is closing. Its work on the history goes on at the next start.")
        self._on_progress(progress)

    def _tell_of_rescue(self, result: str, kept: Path | None) -> None:
        self._on_progress(None)
        if self._copy:
            self._on_problem(f"{result} {self.path} is read-only, so it stays damaged. Export the chats to keep them.")
        else:
            self._on_problem(f"{result} The damaged file was kept as {kept}." if kept else result)


def _number_of(path: Path | None) -> int | None:
    """Return the number that tells a file from another that had the same name, or None if it is missing."""
    try:
        return path.stat().st_ino if path else None
    except FileNotFoundError:
        return None
