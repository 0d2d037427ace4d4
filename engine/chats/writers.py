"""Tell a reply that another process is still writing from one whose process has died."""

import functools
import os

import psutil


def is_at_work(writer: str | None) -> bool:
    """Return whether another process is still writing a turn. This one has its own unfinished turn in memory."""
    pid = (writer or "").partition("@")[0]
    return pid.isdecimal() and writer != this_writer() and writer == _writer(int(pid))


@functools.cache
def this_writer() -> str | None:
    """Return the name that this process stores with the turns that it has yet to finish."""
    return _writer(os.getpid())


def _writer(pid: int) -> str | None:
    """Name a live process by its id and its start time, which tells it from a later one that got the same id."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{pid}@{process.create_time():.0f}"
    except psutil.Error:
        return None
