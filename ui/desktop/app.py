"""Start Qt and run the window on one event loop that Qt and asyncio share."""

import asyncio
import gc
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import qasync
from PySide6.QtCore import QLibraryInfo, QMessageLogContext, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from engine.base import describe
from engine.providers import list_gpus_ahead
from ui import startup

if TYPE_CHECKING:
    from ui.desktop.window import Window


def run_window() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Qt's loop would sit on Python's own handler
    if sys.platform == "linux":
        list_gpus_ahead()
    app = _start_qt()
    # On Windows qasync's default loop polls a hundred times a second, for asynchronous I/O that we do not use.
    with qasync.QSelectorEventLoop(app) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_show_until_closed())
    return 0


def show_window() -> "Window":
    """The collector would go through every module again and again: now, as they load, and in each full collection."""
    # Each call into Qt gives the GIL up, and by default waits 5 ms to get it back from a busy thread.
    sys.setswitchinterval(0.0005)
    gc.disable()
    from ui.desktop.window import Window  # loads while the GPUs are listed, and with the collector off

    window = Window()
    window.show()
    gc.freeze()
    gc.enable()
    return window


async def _show_until_closed() -> None:
    try:
        window = show_window()
    except OSError as error:
        startup.fail(f"DML Chat cannot use its data folder. {describe(error)}")
    await window.closed.wait()
    await window.controller.close()


def _start_qt() -> QApplication:
    def on_message(kind: QtMsgType, _: QMessageLogContext, __: str) -> None:
        if kind == QtMsgType.QtFatalMsg:
            plugins = Path(QLibraryInfo.path(QLibraryInfo.LibraryPath.PluginsPath))
            startup.fail(startup.explain_platform_failure(str(plugins / "platforms" / "libqxcb.so")))

    qInstallMessageHandler(on_message)
    app = QApplication(sys.argv[:1])
    qInstallMessageHandler(None)
    app.setApplicationName("DML Chat")
    app.setQuitOnLastWindowClosed(False)  # the worker is ended first
    return app
