"""What the benchmarks of the history share."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from engine.chats.records import Chat, Turn, TurnRequest
from engine.chats.store import History, history_path

_MAIN = Path(__file__).parents[2] / "main.py"


def chat_of(*turns: Turn) -> Chat:
    return Chat(title=turns[0].prompt, turns=list(turns))


def turn_of(prompt: str, reply: str = "") -> Turn:
    return Turn(prompt=prompt, reply=reply, state="done", request=TurnRequest(model="model"))


def store_chats(count: int) -> None:
    """Fill the history with chats of one question and an answer of 100 words."""
    reply = "The tide is high at noon, and low at dusk. " * 10
    with contextlib.closing(History(history_path())) as history:
        for first in range(0, count, 1000):
            history.merge([chat_of(turn_of(f"Question {number}", reply)) for number in range(first, first + 1000)])


def run_command(*arguments: object) -> tuple[float, float]:
    """Run a command, and return its time in seconds and its peak memory in MB, sampled every 20 ms."""
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, str(_MAIN), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as app:
        while app.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):  # in a virtual environment on Windows, Python is a child
                process = psutil.Process(app.pid)
                peak_bytes = max(peak_bytes, *(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.02)
    assert app.returncode == 0, command
    return time.perf_counter() - started_s, peak_bytes / 2**20
