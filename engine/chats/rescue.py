"""Replace a damaged history with one that holds all that can be read from it and from its newest sound backup.

A rescue works in a folder beside the history. While its plan is there, no process uses the history: each waits for
the history's lock, and finishes the rescue itself if the process before it was stopped. Every step can be repeated,
and the new history gets its name only once it is whole.
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.files import publish, read_json, write_json
from engine.base.progress import Progress, Reporter
from engine.chats.connection import DamagedError, explaining, log_of, open_history_file, size_of
from engine.chats.salvage import Salvage
from engine.chats.soundness import has_every_row

_LOCK_TRY_S = 0.25
_RELEASE_TIMEOUT_S = 5.0  # an open window notices a rescue within 2 s, and lets go of the file


class _Plan(msgspec.Struct):
    """What a rescue has to remember in case it is stopped."""

    cause: str = "its file cannot be read"
    set_aside: list[str] = []  # the new names of the damaged files, noted before each is renamed
    result: str = ""  # what the user is told; it is noted once the new history is whole


@contextlib.contextmanager
def locked(path: Path, report: Reporter) -> Iterator[None]:
    """Hold the history's lock, which guards its making, its rescue and its backups. A killed process releases it."""
    import filelock  # slow to import, and the window usually starts without it

    lock = filelock.FileLock(f"{path}.lock")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOCK_TRY_S)
        except filelock.Timeout:
            task = "rescue" if is_pending(path) else "back up"
            report(Progress(f"Waiting for another DML Chat to {task} the history"))
    try:
        yield
    finally:
        lock.release()


def is_pending(path: Path) -> bool:
    return (_folder(path) / "plan.json").exists()


def begin(path: Path, cause: str) -> None:
    """Mark the history as damaged, so that whoever uses it next rescues it. The caller holds the lock."""
    if not is_pending(path):
        write_json(_folder(path) / "plan.json", _Plan(cause))


def finish(path: Path, backed_up: list[Path], report: Reporter, tell: Callable[[str, Path | None], object]) -> None:
    """Carry out a pending rescue with these backups, the newest first. The caller holds the lock.

    `tell` gets the result in words for the user, and the damaged file's new path.
    """
    plan_path, new, plan = _folder(path) / "plan.json", _folder(path) / path.name, _Plan()
    with contextlib.suppress(UserError):
        plan = read_json(plan_path, _Plan)
    if new.exists() or not plan.result:
        plan.result = ""
        write_json(plan_path, plan)
        if path.exists() or (size_of(log_of(path)) and not plan.set_aside):
            _remove_with_log(new)  # which lacks the rows of this file
            _set_aside(path, plan, plan_path)
        damaged = [file for name in plan.set_aside if (file := path.with_name(name)).exists()]
        _move_log(path, damaged)
        try:
            found = _build(new, damaged, backed_up, report)
        except DamagedError:  # a power cut can harm the unfinished new file too
            _remove_with_log(new)
            found = _build(new, damaged, backed_up, report)
        plan.result = f"The history was damaged: {plan.cause}. {found}"
        write_json(plan_path, plan)
        publish(new, path)
    tell(plan.result, path.with_name(plan.set_aside[0]) if plan.set_aside else None)
    shutil.rmtree(_folder(path))


def damaged_copies(path: Path) -> list[Path]:
    """Return the damaged files that rescues have set aside."""
    return sorted(path.parent.glob(f"{path.stem}.damaged-*{path.suffix}"))


def _folder(path: Path) -> Path:
    return Path(f"{path}.rescue")


def _set_aside(path: Path, plan: _Plan, plan_path: Path) -> None:
    stamp, copies = time.strftime("%Y%m%d-%H%M%S"), len(damaged_copies(path))
    aside = path.with_suffix(f".damaged-{stamp}-{copies + 1}{path.suffix}")
    if not path.exists():
        path.touch(0o600)  # a log is read only beside its file
    plan.set_aside = [*(name for name in plan.set_aside if name != aside.name), aside.name]
    write_json(plan_path, plan)
    deadline_s = time.monotonic() + _RELEASE_TIMEOUT_S
    while not aside.exists():
        try:
            path.rename(aside)
        except PermissionError as error:  # Windows cannot rename a file that is open
            if time.monotonic() > deadline_s:
                raise UserError(f"{path} is damaged, and in use. Close every DML Chat, then start one.") from error
            time.sleep(_LOCK_TRY_S)


def _move_log(path: Path, damaged: list[Path]) -> None:
    """Have the write-ahead log follow its file. SQLite would otherwise apply it to the new history."""
    if damaged and size_of(log_of(path)):
        log_of(path).replace(log_of(damaged[-1]))
    _remove_with_log(path)


def _remove_with_log(path: Path) -> None:
    for file in log_of(path), Path(f"{path}-shm"), path:
        file.unlink(missing_ok=True)


def _build(new: Path, damaged: list[Path], backed_up: list[Path], report: Reporter) -> str:
    """Write the new history, or the rest of it, and return what was found in words for the user."""
    report(Progress("Reading the damaged history"))
    # An older backup is used only if the newer ones are damaged too, as it may hold drafts that were sent long ago.
    sound = next(filter(has_every_row, backed_up), None)
    used = backed_up[: backed_up.index(sound) + 1] if sound else backed_up
    files = [*reversed(used), *damaged]
    with (
        explaining(new),
        contextlib.closing(Salvage()) as salvage,
        contextlib.closing(open_history_file(new, "mode=rwc")) as db,
    ):
        if files:  # a private history stays private
            new.chmod(files[-1].stat().st_mode & 0o777 | 0o600)
        salvage.read(files, report)
        rescued, lost = salvage.write(db, report), salvage.chats_without_turns()
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # unlike closing, this says so if the disk is full
    found = f"{_chats(rescued)} rescued" if rescued else "No chat could be rescued"
    found += f", and {_chats(lost)} lost." if lost else "."
    if not sound:
        return f"{found} There was no sound backup, so some messages may be missing."
    made = time.strftime("%Y-%m-%d %H:%M", time.localtime(sound.stat().st_mtime))
    return f"{found} The backup of {made} was used, so only messages after that time may be missing."


def _chats(count: int) -> str:
    return "1 chat was" if count == 1 else f"{count:,} chats were"
