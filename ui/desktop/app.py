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

from engine.base import UserError, describe, home
from engine.providers import list_gpus_ahead
from ui import startup
from ui.desktop.single_window import SingleWindow, bring_to_front

if TYPE_CHECKING:
    from ui.desktop.window import Window


def run_window() -> int:
    """Open the window, or bring an open one to the front. Return the exit status when this process is done."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so Ctrl+C works: Python's handler cannot run while Qt waits
    if sys.platform == "linux":
        list_gpus_ahead()
    app = _start_qt()
    single = SingleWindow(home())
    try:
        if not single.claim():
            return 0
    except UserError as error:
        startup.fail(str(error))
    # On Windows qasync's default loop polls a hundred times a second, for asynchronous I/O that we do not use.
    with qasync.QSelectorEventLoop(app) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_show_until_closed(single))
    single.release()
    return 0


def show_window() -> "Window":
    """Import, build and show the main window, with the interpreter tuned to keep it responsive.

    The garbage collector is off meanwhile, and the objects that exist afterwards are frozen. Otherwise it would scan
    every module again and again, both while they load and in each later full collection.
    """
    # Each call into Qt releases the GIL. By default, it would then wait 5 ms to get it back from a busy thread.
    sys.setswitchinterval(0.0005)
    gc.disable()
    from ui.desktop.window import Window  # imported here, while the GPUs are being listed and the collector is off

    window = Window()
    window.show()
    gc.freeze()
    gc.enable()
    return window


async def _show_until_closed(single: SingleWindow) -> None:
    try:
        window = show_window()
    except OSError as error:
        startup.fail(f"DML Chat cannot use its data folder. {describe(error)}")
    single.start_answering(lambda: bring_to_front(window))
    await window.closed.wait()
    single.stop_answering()
    await window.controller.close()


def _start_qt() -> QApplication:
    """Create the application. If Qt cannot start, explain why and exit, instead of letting Qt abort."""

    def on_message(kind: QtMsgType, _: QMessageLogContext, __: str) -> None:
        if kind == QtMsgType.QtFatalMsg:
            plugins = Path(QLibraryInfo.path(QLibraryInfo.LibraryPath.PluginsPath))
            startup.fail(startup.explain_platform_failure(str(plugins / "platforms" / "libqxcb.so")))

    qInstallMessageHandler(on_message)
    app = QApplication(sys.argv[:1])
    qInstallMessageHandler(None)
    app.setApplicationName("DML Chat")
    app.setQuitOnLastWindowClosed(False)  # the loop must keep running until the worker has been ended
    return app
