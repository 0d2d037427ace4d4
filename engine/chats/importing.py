"""Import the chats of a JSON export, one at a time, so that a file of any size needs little memory."""

import io
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.progress import Progress, Reporter
from engine.chats.branches import mended
from engine.chats.exporting import EXPORT_VERSION
from engine.chats.json_stream import JsonStream
from engine.chats.records import Chat, ChatName, clean_title
from engine.chats.store import History

_BATCH_BYTES = 2**19
_LONGEST_GAP_S = 0.03
_CHATS_PER_REPORT = 200


class Imported(NamedTuple):
    chats: list[ChatName]  # all those in the file
    gained: int  # how many of them were new, or had new turns

    def summary(self) -> str:
        total, known = len(self.chats), len(self.chats) - self.gained
        others = f" The history already had {'the other ' if self.gained else ''}{known:,}." if known else ""
        return f"Imported {self.gained:,} of {total:,} chat{'' if total == 1 else 's'}.{others}"


def import_chats(history: History, path: Path, report: Reporter = lambda _: None) -> Imported:
    """Add the chats and turns of an export that are missing. Nothing is overwritten, so this can be repeated.

    The whole file is checked before any of it is used. Meanwhile its chats wait in a temporary file, because the export
    may be a pipe, which can be read only once.
    """
    names, gained, done = [], 0, 0
    with tempfile.TemporaryFile() as checked:
        for chat in read_export(path, report):
            names.append(ChatName(chat.id, chat.title))
            checked.write(msgspec.json.encode(chat) + b"\n")
        checked.seek(0)
        while lines := checked.readlines(_BATCH_BYTES):
            report(Progress("Importing chats", done, len(names)))
            started_s = time.monotonic()
            gained += history.merge([msgspec.json.decode(line, type=Chat) for line in lines])
            done += len(lines)
            time.sleep(min(time.monotonic() - started_s, _LONGEST_GAP_S))  # so that others can get the write lock
    return Imported(names, gained)


def read_export(path: Path, report: Reporter = lambda _: None) -> Iterator[Chat]:
    """Yield the chats of an export. The file is known to be sound only once the last has been yielded."""
    with path.open("rb") as stream:
        try:
            for number, document in enumerate(_documents(stream, path)):
                if number and number % _CHATS_PER_REPORT == 0 and stream.seekable():
                    report(Progress("Checking the file", stream.tell(), os.fstat(stream.fileno()).st_size, "bytes"))
                if (chat := _checked(document, f"In {path}, chat number {number + 1:,}")).turns:
                    yield chat
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path} is not valid JSON ({error}). Only a whole JSON export can be imported. Export the chats again."
            ) from error


def _documents(stream: io.BufferedReader, path: Path) -> Iterator[Any]:
    """Yield the JSON of each chat, and check the rest of the export."""
    document, found = JsonStream(stream), set()
    for key in document.keys() if document.peek() != "[" else ():
        if key == "chats" and document.peek() == "[":
            found.add("chats")
            yield from document.items()
        elif isinstance(value := document.value(), int) and key == "version":
            found.add("version")
            if value > EXPORT_VERSION:
                raise TooNewError(path, value, EXPORT_VERSION)
    if missing := sorted({"chats", "version"} - found):
        raise UserError(
            f"{path} is not an export of DML Chat's chats: it lacks the field `{missing[0]}`. "
            "Make one with: dmlchat chats export --all --out chats.json"
        )


def _checked(document: Any, place: str) -> Chat:
    """Return a chat as the history will store it, or raise a UserError that says what is wrong at this `place`."""
    advice = "Correct it, or export it again."
    try:
        chat = msgspec.json.decode(msgspec.json.encode(document), type=Chat)  # which refuses half a surrogate pair
    except msgspec.ValidationError as error:
        raise UserError(f"{place} has an unexpected content: {error}. {advice}") from error
    later = {turn.id for turn in chat.turns}
    for turn in chat.turns:
        if turn.id not in later or turn.parent in later:
            raise UserError(f"{place} has the turn {turn.id} twice, or before its parent. {advice}")
        later.remove(turn.id)
        turn.state = "done" if turn.state == "done" else "interrupted"
    # A turn can lack its parent if one process removed a failed turn while another added to it.
    return msgspec.structs.replace(chat, title=clean_title(chat.title) or "Untitled", turns=mended(chat.turns))
