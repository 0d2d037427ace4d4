"""Search ten chats whose attachments, of 99,000 characters or 990,000, hold ß and ligatures."""

import contextlib
import time

from benchmarks.growth import Figures
from benchmarks.growth._chats import chat_of, turn_of
from engine.chats.store import History, history_path
from engine.prompt.attachments import Attachment

_FILLER = "Die Straße am Fluß ist ﬂach und ﬁndet kein Ende. "


def measure(scale: int) -> Figures:
    half = _FILLER * (99_000 * scale // len(_FILLER) // 2)
    figures = {}
    with contextlib.closing(History(history_path())) as history:
        for number in range(10):
            turn = turn_of(f"Question {number}")
            turn.attachments = (Attachment("notes.txt", f"Anfang {half}Mitte {half}Schluß"),)
            history.merge([chat_of(turn)])
        for place, query in {"start": "anfang", "middle": "mitte", "end": "schluss"}.items():
            started_s = time.perf_counter()
            found = history.search(query, 60)
            figures[f"hit at the {place}, s"] = time.perf_counter() - started_s
            assert [query in entry.excerpt.casefold() for entry in found] == [True] * 10
    return figures
