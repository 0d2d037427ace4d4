"""Measure search and start-up with 10,000 saved chats, and opening and scrolling a chat of 2,000 messages.

python -m benchmarks.big_history
"""

import asyncio
import contextlib
import itertools
import os
import random
import statistics
import string
import time
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.desktop import describe_stalls, in_window, scratch_home, stalls
from benchmarks.window_start import seconds_to_type
from engine.case import Outcome
from engine.chats.records import Chat, Turn, TurnRequest, title_for
from engine.chats.store import History, history_path

if TYPE_CHECKING:
    from ui.desktop.window import Window

CHATS, TURNS, LONG_TURNS, RESULTS, STARTS = 10_000, 3, 1000, 60, 5
QUERIES = [
    "the",
    "t",
    "th",
    "the of and",
    "needle",
    "nothing-has-this",
    "灯台",
    "的",
    '"the" OR *',
    "c++",
    ".",
    "for x in",
]
_chance = random.Random(1)
_WORDS = ["the", "of", "and", "的", *("".join(_chance.choices(string.ascii_lowercase, k=6)) for _ in range(30_000))]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))  # Zipf's law, as in real text
_CODE = "\n\n```python\nfor x in range(3):\n    print(x)  # c++\n```"


def _sentence(words: int) -> str:
    return " ".join(_chance.choices(_WORDS, cum_weights=_WEIGHTS, k=words)) + "."


def _chat(turns: int, age_s: float) -> Chat:
    chat = Chat(created=time.time() - age_s, updated=time.time() - age_s, turns=[])
    for _ in range(turns):
        rare = _chance.choices(["", _CODE, " needle 海边的灯台"], [80, 19.9, 0.1])[0]
        reply = f"{_sentence(_chance.randint(10, 90))}\n\n{_sentence(40)}{rare}"
        turn = Turn(
            parent=chat.leaf, prompt=_sentence(12), reply=reply, state="done", request=TurnRequest(model="model")
        )
        turn.outcome, chat.leaf = Outcome(model="model", tokens_per_second=30), turn.id
        chat.turns.append(turn)
    chat.title = title_for(chat.turns[0])
    return chat


def measure_search(history: History) -> None:
    times_ms = {}
    for query in QUERIES:
        started_s = time.perf_counter()
        found = history.search(query, RESULTS)
        times_ms[f"{query} ({len(found)})"] = 1000 * (time.perf_counter() - started_s)
    print("search, in ms, with the chats found:", ", ".join(f"{query} {ms:.0f}" for query, ms in times_ms.items()))
    print(f"search: at most {max(times_ms.values()):.0f} ms")


def measure_start(full: Path) -> None:
    """Print the window's start-up time with the data folder `full`, and with one that has no chats."""
    with scratch_home() as empty:
        times_s: dict[Path, list[float]] = {empty: [], full: []}
        for home in [empty, full] * STARTS:
            os.environ["DMLCHAT_HOME"] = str(home)
            times_s[home].append(seconds_to_type())
    without_s, with_s = map(statistics.median, times_s.values())
    print(f"start-up: {with_s:.2f} s, against {without_s:.2f} s with no chats: {with_s / without_s:.2f}")


async def measure_long_chat(window: "Window", chat_id: str) -> None:
    await asyncio.sleep(1.5)
    started_s = time.perf_counter()
    await window.chat.state.open(chat_id)
    window.repaint()
    assert LONG_TURNS - 1 in window.chat.transcript.views
    print(f"opening {2 * LONG_TURNS:,} messages: {time.perf_counter() - started_s:.2f} s")
    await asyncio.sleep(1)
    bar = window.chat.transcript.verticalScrollBar()
    with stalls() as passes:
        for _ in range(400):
            bar.setValue(bar.value() - 60)
            await asyncio.sleep(1 / 60)
    slow = sum(by_clock_s > 1 / 30 for by_clock_s, _ in passes)
    print(f"scrolling, 400 steps of 60 pixels: {slow} over 33 ms; {describe_stalls(passes)}")


if __name__ == "__main__":
    with scratch_home() as home:
        with contextlib.closing(History(history_path())) as history:
            history.merge([*(_chat(TURNS, 3000 * age) for age in range(CHATS, 0, -1)), long := _chat(LONG_TURNS, 0)])
        print(f"{CHATS:,} chats of {2 * TURNS} messages: {history_path().stat().st_size / 2**20:.0f} MB")
        with contextlib.closing(History(history_path())) as history:
            measure_search(history)
            started_s = time.perf_counter()
            history.delete(history.entries(2)[1].id)
            print(f"deleting a chat for good: {time.perf_counter() - started_s:.1f} s")
        measure_start(home)
        in_window(lambda window: measure_long_chat(window, long.id))
