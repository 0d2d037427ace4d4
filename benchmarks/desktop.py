"""Helpers for the window's benchmarks: a temporary data folder, the real window, and a timer on its event loop."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import qasync
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QApplication

from engine.base import paths
from engine.base.settings import SettingsFile
from ui.desktop.app import show_window
from ui.desktop.window import Window


@contextlib.contextmanager
def scratch_home(model: str | None = None) -> Iterator[Path]:
    """Point DMLCHAT_HOME at a temporary data folder, which has the user's models but none of their chats."""
    library, before = SettingsFile(paths.home() / "settings.json").library_folder, str(paths.home())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        SettingsFile(Path(folder, "settings.json")).update(library=str(library), model=model, device="cpu")
        os.environ["DMLCHAT_HOME"] = folder
        try:
            yield Path(folder)
        finally:
            os.environ["DMLCHAT_HOME"] = before


def in_window(work: Callable[[Window], Awaitable[None]]) -> None:
    """Open the real window, run `work` on its event loop, and then shut the app down."""

    async def main() -> None:
        window = show_window()
        try:
            await work(window)
        finally:
            await window.controller.close()

    with qasync.QSelectorEventLoop(QApplication([])) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(main())


async def reply_to(window: Window, text: str) -> None:
    """Send a message as the user would, and wait until the reply has ended."""
    window.chat.composer.editor.setPlainText(text)
    window.chat.composer.button.click()
    await window.chat.state.reply_over()


@contextlib.contextmanager
def stalls() -> Iterator[list[tuple[float, float]]]:
    """Time the event loop's passes while the block runs, to find the moments when the window would feel frozen.

    The list that is yielded gains a pair for each pass: its seconds by the clock, and in this thread's processor time.
    """
    passes, last = [], (time.perf_counter(), time.thread_time())

    def on_tick() -> None:
        nonlocal last
        now = time.perf_counter(), time.thread_time()
        passes.append((now[0] - last[0], now[1] - last[1]))
        last = now

    timer = QTimer(interval=4, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(on_tick)
    timer.start()
    try:
        yield passes
    finally:
        timer.stop()


def describe_stalls(passes: list[tuple[float, float]]) -> str:
    by_clock_s, own_s = (max(column) for column in zip(*passes, strict=True))
    return f"longest stall {1000 * by_clock_s:.0f} ms ({1000 * own_s:.0f} ms of its own processor time)"
