"""Catch the exceptions that nothing expected, write them to the app's log, and show a card about them."""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from PySide6.QtCore import QObject, QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFrame

import engine
from engine.base import app_log_path, log_bug, start_app_log
from ui.desktop.widgets import Button, Icon, IconButton, Label, announce, column, row

_SHOWN_CHARACTERS = 300
_log = logging.getLogger(__name__)


class BugCatcher(QObject):
    """Until `close`, it takes every exception that escapes from a Qt slot, a thread, a task or a callback."""

    caught = Signal(str)  # the exception's type and message, from whichever thread

    def __init__(self) -> None:
        super().__init__()
        start_app_log()
        _log.info("DML Chat %s opened its window", engine.__version__)
        self._loop = asyncio.get_running_loop()
        self._earlier_hooks = sys.excepthook, threading.excepthook, self._loop.get_exception_handler()
        sys.excepthook = lambda _kind, error, _trace: self.report(error)
        threading.excepthook = lambda arguments: self.report(arguments.exc_value)
        self._loop.set_exception_handler(self._on_loop_error)

    def report(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, SystemExit | asyncio.CancelledError):
            return
        log_bug(error)
        if sys.stderr:  # whoever started the app from a terminal also gets the message, which the log leaves out
            traceback.print_exception(error)
        self.caught.emit(f"{type(error).__name__}: {error}")

    def close(self) -> None:
        sys.excepthook, threading.excepthook, loop_handler = self._earlier_hooks
        self._loop.set_exception_handler(loop_handler)

    def _on_loop_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            self.report(error)  # without asyncio's own message, which quotes a callback's arguments
        else:
            _log.warning("asyncio: %s", context["message"])


class BugCard(QFrame):
    """Says that DML Chat itself has failed. It floats over the views, because that can happen in any of them."""

    def __init__(self, on_report: Callable[[], object]) -> None:
        super().__init__()
        self._count = 0
        self.title, self.detail = Label(role="danger", wrap=True), Label(role="small", wrap=True)
        self.report = Button("Report", on_report, "bug-outline")
        show_log = Button("Show the log", _show_log_folder, "folder-outline")
        advice = "What you last did may not have worked. The app's log says where it failed, without any chat text."
        heading = row(Icon("alert-circle-outline", "danger", 20), self.title, IconButton("Dismiss", "close", self.hide))
        self.setProperty("role", "failure")
        self.setLayout(
            column(heading, Label(advice, wrap=True), self.detail, row(self.report, show_log, None), margins=14)
        )
        self.hide()

    def show_bug(self, description: str) -> None:
        self._count = 1 if self.isHidden() else self._count + 1
        self.title.setText("DML Chat ran into a bug" + (f" ({self._count} times)" if self._count > 1 else ""))
        self.detail.setText(" ".join(description.split())[:_SHOWN_CHARACTERS])
        if self.isHidden():
            self.show()
            announce(self, self.title.text())


def _show_log_folder() -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(app_log_path().parent))
