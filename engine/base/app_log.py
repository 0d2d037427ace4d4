"""The app's own log: a few small files that record its starts, its failed runs and its bugs, for a later report.

It never holds the text of a chat. Callers log only fixed words, numbers and codes. An exception is recorded by its
type and its stack, without its message, which can quote whatever the code was working on.
"""

import contextlib
import logging
import logging.handlers
import traceback
from pathlib import Path
from typing import Any

from engine.base import paths

FILE_LIMIT_BYTES = 256 * 2**10
EARLIER_FILES = 2
_REPORTED_LINES = 400
_PACKAGES = ("engine", "ui")  # other libraries' logs might quote a chat


def app_log_path() -> Path:
    return paths.home() / "logs" / "dmlchat.log"


def start_app_log() -> None:
    """Send what our own modules log to the data folder. The file is made only when there is something to write."""
    handler = _Handler(
        app_log_path(), maxBytes=FILE_LIMIT_BYTES, backupCount=EARLIER_FILES, encoding="utf-8", delay=True
    )
    handler.setFormatter(_Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"))
    for name in _PACKAGES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]


def log_bug(error: BaseException) -> None:
    """Record an exception that nothing expected."""
    logging.getLogger(__name__).error("An unexpected exception", exc_info=error)


def read_app_log() -> list[str]:
    """Return the latest lines of the log, oldest first."""
    path, lines = app_log_path(), []
    for file in path.with_name(f"{path.name}.1"), path:
        with contextlib.suppress(OSError):
            lines += file.read_text(encoding="utf-8", errors="replace").splitlines()
    return lines[-_REPORTED_LINES:]


class _Handler(logging.handlers.RotatingFileHandler):
    """Closes the file after each record, because Windows cannot rotate a file that another DML Chat holds open."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
            super().emit(record)
            if self.stream:
                stream, self.stream = self.stream, None
                stream.close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Say nothing: a full disk is reported by whatever the user was trying to save."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # another handler may have left its own text there, with the exception's message
        return super().format(record)

    def formatException(self, exc_info: Any) -> str:
        return "\n".join(_without_message(exc_info[1], set()))


def _without_message(error: BaseException | None, seen: set[int]) -> list[str]:
    """Return the lines of an exception's stack and type, after those of the exceptions that led to it."""
    if error is None or id(error) in seen:
        return []
    seen.add(id(error))
    inner = [error.__cause__ or error.__context__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
    earlier = [line for each in inner for line in _without_message(each, seen)]
    stack = "".join(traceback.format_tb(error.__traceback__)).splitlines()
    return [*earlier, "Traceback (most recent call last):", *stack, type(error).__qualname__]
