"""Let several processes change one folder of things, such as the library, so that a kill at any moment harms nothing.

A job builds its result in a fresh folder, and one rename makes that part of the root:

    ROOT/.partial/KEY.lock           held by the job's process, and released by the system if that dies
    ROOT/.partial/KEY/work-XXXX/     the job's own folder, which no later job uses
    ROOT/.partial/KEY/download/      kept after a failure, so that it can resume; download.json says what it is
    ROOT/.removed-XXXX/              something that is being deleted

One more lock, the guard, is held briefly for each step that reads and then changes the root. Whatever is in .partial
without a held lock belongs to nobody: `sweep` deletes it, and `unfinished` shows the downloads.
"""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine.base.errors import UserError
from engine.base.files import delete, disk_bytes, rename
from engine.base.formats import JsonFormat
from engine.base.progress import Progress, Reporter

if TYPE_CHECKING:
    from filelock import BaseFileLock

PARTIAL = ".partial"
_DOWNLOAD, _RECORD = "download", "download.json"
_DISCARDED = (".removed-*", ".moving-*", ".partial-*")  # the first release left the last two
_POLL_S = 0.05
_PATIENCE_S = 3.0  # how long `alone` waits for the running jobs


class _Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    address: str
    total_bytes: int


_RECORD_FORMAT = JsonFormat(_Record, 1)


class Unfinished(msgspec.Struct, frozen=True):
    """A download that has not become part of the root yet. Asking for its `address` again resumes it."""

    address: str
    disk_bytes: int
    total_bytes: int
    path: Path


@dataclass(frozen=True)
class Job:
    """One piece of work on `root`, which is not moved while the job runs. `work` is deleted when it ends."""

    root: Path
    work: Path

    def download_folder(self, address: str, total_bytes: int) -> Path:
        """Return the folder that outlasts this job if it fails, with whatever an earlier job with its key left."""
        _RECORD_FORMAT.write(self.work.parent / _RECORD, _Record(address=address, total_bytes=total_bytes))
        (folder := self.work.parent / _DOWNLOAD).mkdir(exist_ok=True)
        return folder


class Staging:
    """Runs the jobs on one folder. `root` is asked for that folder before each job, and may raise a UserError."""

    def __init__(self, root: Callable[[], Path], guard: Path) -> None:
        self._root, self._guard = root, guard

    @classmethod
    def at(cls, root: Path) -> "Staging":
        """Return the Staging of a folder that never moves."""
        return cls(lambda: root, root.with_name(f"{root.name}.lock"))

    @contextlib.contextmanager
    def guard(self, report: Reporter = lambda _: None) -> Iterator[Path]:
        """Keep every other process and thread from changing the root, and yield it. Blocks must not be nested."""
        with self._guarded(report):
            yield self._root()

    @contextlib.contextmanager
    def job(self, key: str, report: Reporter) -> Iterator[Job]:
        """Run a job, once any other with the same `key` has ended."""
        self.sweep()
        while True:
            with self.guard(report) as root:
                folder = root / PARTIAL / hashlib.sha256(key.casefold().encode(errors="replace")).hexdigest()[:16]
                if lock := _try_lock(_lock_of(folder)):
                    break
            report(Progress("Waiting for another DML Chat that is working on the same files"))
            time.sleep(_POLL_S * 4)
        try:
            (work := folder / f"work-{uuid.uuid4().hex[:8]}").mkdir(parents=True)
            yield Job(root, work)
        finally:
            _tidy(folder)
            with contextlib.suppress(OSError), self._guarded(lambda _: None):
                _drop(lock)
            lock.release()

    @contextlib.contextmanager
    def alone(self, report: Reporter) -> Iterator[Path]:
        """Do what `guard` does, once no job is running. Raise a UserError if one does not end soon."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while True:
            with self.guard(report) as root:
                if not _sweep(root):
                    yield root
                    return
            if time.monotonic() > deadline_s:
                raise UserError("A download or a conversion is running in a DML Chat. Wait for it, or cancel it.")
            report(Progress("Waiting for another DML Chat"))
            time.sleep(_POLL_S * 4)

    def sweep(self) -> None:
        """Delete what killed processes left, apart from downloads. This never waits for another process, or fails."""
        with contextlib.suppress(UserError, OSError):
            if any(self._root().glob(f"{PARTIAL}/*")) or any(_discarded(self._root())):
                with self.unless_guarded() as is_free:
                    if is_free:
                        _sweep(self._root())

    @contextlib.contextmanager
    def unless_guarded(self) -> Iterator[bool]:
        """Take the guard if that needs no waiting, and yield whether it was taken."""
        lock = _try_lock(self._guard)
        try:
            yield lock is not None
        finally:
            if lock:
                lock.release()

    def unfinished(self) -> list[Unfinished]:
        """Return the downloads that can resume, and those that are running."""
        found = []
        for path in sorted(self._root().glob(f"{PARTIAL}/*/{_RECORD}")):
            with contextlib.suppress(UserError, OSError):  # it has just ended
                record, folder = _RECORD_FORMAT.read(path), path.with_name(_DOWNLOAD)
                found.append(Unfinished(record.address, disk_bytes(folder), record.total_bytes, folder))
        return found

    def discard(self, download: Unfinished) -> None:
        """Delete an unfinished download, or raise a UserError if it is running."""
        with self.guard():
            if not (lock := _try_lock(_lock_of(download.path.parent))):
                raise UserError(f"{download.address} is being downloaded. Cancel that download first.")
            delete(download.path.parent)
            _drop(lock)

    @contextlib.contextmanager
    def _guarded(self, report: Reporter) -> Iterator[None]:
        started_s = time.monotonic()
        while not (lock := _try_lock(self._guard)):
            if time.monotonic() - started_s > 1:
                report(Progress("Waiting for another DML Chat, which may be moving the library"))
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            lock.release()


def set_aside(path: Path) -> Path:
    """Take a thing out of its root in one step, and return where it is now. The caller deletes that, or else a sweep.

    On Windows this raises PermissionError while a process has one of its files open, and then nothing is lost.
    """
    return rename(path, path.with_name(f".removed-{uuid.uuid4().hex[:8]}"))


def _sweep(root: Path) -> bool:
    """Delete what belongs to no running job, and return whether a job is running. The caller holds the guard."""
    is_busy = False
    for path in _discarded(root):
        delete(path)
    for name in {path.name.removesuffix(".lock") for path in root.glob(f"{PARTIAL}/*")}:
        if lock := _try_lock(_lock_of(root / PARTIAL / name)):
            _tidy(root / PARTIAL / name)
            _drop(lock)
        else:
            is_busy = True
    return is_busy


def _discarded(root: Path) -> list[Path]:
    return [path for pattern in _DISCARDED for path in root.glob(pattern)]


def _tidy(folder: Path) -> None:
    """Delete a job's folder, apart from a download that can resume."""
    with contextlib.suppress(UserError, OSError):
        _RECORD_FORMAT.read(folder / _RECORD)
        if any((folder / _DOWNLOAD).iterdir()):
            for path in set(folder.iterdir()) - {folder / _DOWNLOAD, folder / _RECORD}:
                delete(path)
            return
    delete(folder)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _try_lock(path: Path) -> "BaseFileLock | None":
    from filelock import FileLock, Timeout  # takes about 20 ms, and the window starts without it

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def _drop(lock: "BaseFileLock") -> None:
    """Release a job's lock and delete its file. Only under the guard is no other process about to take that file."""
    lock.release()
    delete(path := Path(lock.lock_file))
    with contextlib.suppress(OSError):  # other jobs are using it
        path.parent.rmdir()
