"""Time a command of the app, in a process of its own."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO

import psutil

_MAIN = Path(__file__).parents[2] / "main.py"


def run_command(*arguments: object, status: int = 0, stdin: BinaryIO | None = None) -> tuple[float, float]:
    """Run a command, and return its time in seconds and its peak memory in MB, sampled every 20 ms."""
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, str(_MAIN), *map(str, arguments)]
    with subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as app:
        while app.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):  # in a virtual environment on Windows, Python is a child
                process = psutil.Process(app.pid)
                peak_bytes = max(peak_bytes, *(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.02)
    assert app.returncode == status, command
    return time.perf_counter() - started_s, peak_bytes / 2**20
