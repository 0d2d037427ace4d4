"""Measure the time from starting the app until a typed letter is on screen, and the processor time used when idle.

python -m benchmarks.window_start [MODEL]
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.desktop import in_window, reply_to, scratch_home

if TYPE_CHECKING:
    from ui.desktop.window import Window

ROUNDS, IDLE_S = 7, 15
# This script runs the app's own entry point, and presses a key as soon as the window shows its chat.
_TYPIST = """
import os, main, ui.desktop.app as app
from PySide6.QtCore import QCoreApplication, QEvent, Qt, QTimer
from PySide6.QtGui import QKeyEvent
def type_in(window):
    if not (window.windowHandle().isExposed() and window.chat.state.is_started):
        return QTimer.singleShot(1, lambda: type_in(window))
    QCoreApplication.sendEvent(window.focusWidget(), QKeyEvent(QEvent.KeyPress, Qt.Key_A, Qt.NoModifier, "a"))
    window.repaint()
    print(window.chat.composer.editor.text(), flush=True)
    os._exit(0)
show = app.show_window
app.show_window = lambda: (window := show(), QTimer.singleShot(0, lambda: type_in(window)))[0]
main.main()
"""


def seconds_to_type() -> float:
    """Start the app in a new process, and return the seconds until it shows a typed letter.

    Bytecode is cached between starts, as it is in any installation, so the very first start is slower.
    """
    environment = {"PYTHONPYCACHEPREFIX": str(Path(tempfile.gettempdir(), "dmlchat-bytecode")), **os.environ}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started_s, root = time.perf_counter(), Path(__file__).parents[1]
    with subprocess.Popen([sys.executable, "-c", _TYPIST], cwd=root, env=environment, stdout=subprocess.PIPE) as app:
        assert app.stdout and app.stdout.readline().strip() == b"a"
        return time.perf_counter() - started_s


def report_start(what: str) -> None:
    times_s = [seconds_to_type() for _ in range(1 + ROUNDS)][1:]
    print(
        f"ready for typing, {what}: {statistics.median(times_s):.2f} s (from {min(times_s):.2f} to {max(times_s):.2f})"
    )


async def idle(window: "Window") -> None:
    """Print the share of a core that the window uses when idle, after one reply if a model is selected."""
    if window.controller.model:
        await reply_to(window, "What is the capital of France?")
    await asyncio.sleep(2)
    used_s = time.process_time()
    await asyncio.sleep(IDLE_S)
    state = "with a model loaded" if window.side.loaded else "without a model"
    print(f"idle, {state}: {(time.process_time() - used_s) / IDLE_S:.2%} of a core")


if __name__ == "__main__":
    with scratch_home(*sys.argv[1:]):
        report_start("in a new chat")
        in_window(idle)
        report_start("in the chat that was open")
