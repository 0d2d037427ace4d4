"""Read what can still be read from a damaged store, without changing it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from engine.chats.records import Chat, ChatSettings, Draft, Turn, decode_record, title_for

_MOST_MISSES = 5000  # unreadable rows in a row, after which the rest of a table is given up
_NOTE_SHAPES: dict[str, Any] = {"draft": Draft, "preset": ChatSettings}


def salvage(path: Path) -> tuple[list[Chat], list[tuple[str, str, str]]]:
    """Return the chats that can be read, and the rows of the drafts and presets that can."""
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        with contextlib.suppress(sqlite3.DatabaseError):
            db.execute("PRAGMA writable_schema = ON")  # which also lets a file that was cut short be read
        chats: dict[str, Chat] = {}
        for row in _rows(db, "chats", "id, title, created, updated, pinned, settings, leaf"):
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                fields = dict(row) | {"settings": msgspec.json.decode(row["settings"])}
                chats[row["id"]] = msgspec.convert(fields, Chat, strict=False)
        for chat_id, stored in _rows(db, "turns", "chat, json"):
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                turn = decode_record(stored, Turn)
                lost = msgspec.convert({"id": chat_id, "title": title_for(turn), "updated": turn.created}, Chat)
                _attach(turn, chats.setdefault(chat_id, lost))
        notes = []
        for kind, name, stored in _rows(db, "notes", "kind, name, json"):
            with contextlib.suppress(msgspec.DecodeError, TypeError, KeyError):
                decode_record(stored, _NOTE_SHAPES[kind])
                notes.append((kind, name, stored))
    return [chat for chat in chats.values() if chat.turns], notes


def _attach(turn: Turn, chat: Chat) -> None:
    """Add a turn to its chat. If its parent is lost, it follows the turn before it."""
    if turn.parent and not any(earlier.id == turn.parent for earlier in reversed(chat.turns)):
        turn.parent = chat.turns[-1].id if chat.turns else None
    if turn.state == "writing":
        turn.state = "interrupted"
    chat.turns.append(turn)


def _rows(db: sqlite3.Connection, table: str, columns: str) -> Iterator[sqlite3.Row]:
    """Yield a table's rows with one query each, so as to step over the pages that cannot be read."""
    db.row_factory = sqlite3.Row
    following = f"SELECT min(rowid) FROM {table} WHERE rowid > ?"
    last = misses = 0
    while misses < _MOST_MISSES:
        try:
            (number,) = db.execute(following, (last,)).fetchone()
            if not isinstance(number, int) or number <= last:
                return
            yield from db.execute(f"SELECT {columns} FROM {table} WHERE rowid = ?", (number,)).fetchall()
            last, misses = number, 0
        except sqlite3.DatabaseError:
            last, misses = last + 1, misses + 1
