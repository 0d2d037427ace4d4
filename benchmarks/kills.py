"""Kill the window at random moments while a reply streams, and measure how much of the reply the history loses.

    python -m benchmarks.kills [KILLS]

The model is a tiny one that never stops, so that it loads quickly and the history is written all the time.
"""

import contextlib
import json
import random
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.desktop import in_window, reply_to, scratch_home
from engine.chats.records import ChatSettings
from engine.chats.store import History, history_path
from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint

if TYPE_CHECKING:
    from ui.desktop.window import Window

AT_ONCE = 2  # how many windows run at a time, all writing to one history


async def _be_killed(window: "Window", model: str, message: str) -> None:
    """Stream a reply in the child process, and print each part of its text with the time at which it arrived."""
    window.controller.model, window.controller.device = model, "cpu"
    window.chat.new_chat()
    await window.chat.state.configure(ChatSettings(context=100_000))
    window.chat.state.reply_grew.connect(lambda text: print(json.dumps([time.time(), text]), flush=True))
    await reply_to(window, message)


def kill_once(model: Path, message: str, after_s: float) -> float:
    """Start a window, kill it `after_s` seconds into its reply, and check that the history is intact.

    Return how many seconds of the reply were lost: the time from the arrival of the first unsaved text until the kill.
    """
    command = [sys.executable, "-m", "benchmarks.kills", "--victim", str(model), message]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE) as app:
        assert app.stdout
        lines, killed_at_s = [app.stdout.readline()], []

        def kill() -> None:
            killed_at_s.append(time.time())
            app.kill()

        threading.Timer(after_s, kill).start()
        lines += app.stdout.readlines()
    assert killed_at_s, "the window ended by itself"
    deltas = [json.loads(line) for line in lines if line.endswith(b"\n")]
    with contextlib.closing(sqlite3.connect(history_path(), timeout=30)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        db.execute("INSERT INTO turn_words (turn_words) VALUES ('integrity-check')")
    with contextlib.closing(History(history_path(), sys.exit)) as history:
        history.recover()
        (turn,) = history.load(history.search(message, 1)[0].id).turns
    assert (turn.prompt, turn.state) == (message, "interrupted")
    seen = "".join(text for _, text in deltas)
    assert seen[: len(turn.reply)] == turn.reply[: len(seen)]  # the last token may have been saved but not yet printed
    length = 0
    return float(
        next((killed_at_s[0] - at_s for at_s, text in deltas if (length := length + len(text)) > len(turn.reply)), 0)
    )


def main(kills: str = "50") -> None:
    with scratch_home() as home, ThreadPoolExecutor(AT_ONCE) as pool:
        write_tiny_checkpoint(home / "checkpoint", max_position_embeddings=131072)
        convert(home / "checkpoint", home / "tiny", "cpu", "fp32")
        lost_s = list(
            pool.map(lambda n: kill_once(home / "tiny", f"Message {n:04}", random.uniform(0, 1.5)), range(int(kills)))
        )
    print(f"{len(lost_s)} kills: every message kept, every reply marked as interrupted, the store intact each time")
    print(f"lost of a reply: at most {max(lost_s):.2f} s, on average {sum(lost_s) / len(lost_s):.2f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--victim"]:
        in_window(lambda window: _be_killed(window, *sys.argv[2:]))
    else:
        main(*sys.argv[1:])
