"""Import the chats of an export, one at a time, so that a file of any size needs little memory."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.base.progress import Progress, Reporter
from engine.chats.foreign.messages import LeftOut
from engine.chats.import_sources import ChatReader
from engine.chats.records import Chat, ChatName
from engine.chats.store import History

_BATCH_BYTES = 2**19
_LONGEST_GAP_S = 0.03


class Imported(NamedTuple):
    chats: list[ChatName]  # all those in the file
    gained: int  # how many of them were new, or had new turns
    left_out: LeftOut  # how many of each thing that another app's chats had, and that cannot be held here

    def summary(self) -> str:
        total, known = len(self.chats), len(self.chats) - self.gained
        others = f" The history already had {'the other ' if self.gained else ''}{known:,}." if known else ""
        counts = ", ".join(f"{what} ({count:,})" for what, count in self.left_out.items())
        rest = f" Left out: {counts}." if counts else ""
        return f"Imported {self.gained:,} of {total:,} chat{'' if total == 1 else 's'}.{others}{rest}"


def import_chats(history: History, path: Path, report: Reporter = lambda _: None) -> Imported:
    """Add the chats and turns of an export that are missing. Nothing is overwritten, so this can be repeated.

    The whole file is checked before any of it is used. Meanwhile its chats wait in a temporary file, because the export
    may be a pipe, which can be read only once.
    """
    names, gained, done, reader = [], 0, 0, ChatReader(report)
    with tempfile.TemporaryFile() as checked:
        for chat in reader.read(path):
            names.append(ChatName(chat.id, chat.title))
            checked.write(msgspec.json.encode(chat) + b"\n")
        checked.seek(0)
        while lines := checked.readlines(_BATCH_BYTES):
            report(Progress("Importing chats", done, len(names)))
            started_s = time.monotonic()
            gained += history.merge([msgspec.json.decode(line, type=Chat) for line in lines])
            done += len(lines)
            time.sleep(min(time.monotonic() - started_s, _LONGEST_GAP_S))  # so that others can get the write lock
    return Imported(names, gained, +reader.left_out)
