"""Tell a sound history, or a sound row of one, from a damaged one."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

import msgspec

from engine.chats.connection import DamagedError, connect, explaining
from engine.chats.pages import Row
from engine.chats.records import ChatSettings, Draft, Id, Timestamp, Turn, decode_record

TABLE_OF_WIDTH = {10: "chats", 8: "chats", 5: "turns", 3: "notes"}  # a row from before format 3 has 8 columns
_COLUMNS: dict[str, Any] = {
    "chats": tuple[int | None, Id, str, Timestamp, Timestamp, int, str, Id | None, str, Timestamp | None],
    "turns": tuple[int | None, Id, Id, str | None, str],
    "notes": tuple[str, str, str],
}
_NOTE_SHAPES: dict[str, Any] = {"draft": Draft, "preset": ChatSettings}


def widened(row: Row) -> Row:
    """Return a row with the columns that were added to its table after it was written."""
    return (*row, "", None) if len(row) == 8 else row


def is_sound_row(table: str, row: Row) -> bool:
    """Return whether a row has its table's columns, and the record in it can be read."""
    try:
        msgspec.convert(widened(row), _COLUMNS[table])
        if table == "turns":
            return bool(decode_record(row[4], Turn).id == row[2])
        stored, shape = (row[6], ChatSettings) if table == "chats" else (row[2], _NOTE_SHAPES.get(row[0], object))
        decode_record(stored, shape)
    except msgspec.DecodeError:
        return False
    return True


def require_sound_rows(db: sqlite3.Connection) -> None:
    """Raise a DamagedError if a row cannot be read. SQLite's own checks do not look inside a text."""
    for table in _COLUMNS:
        if not all(is_sound_row(table, row) for row in db.execute(f"SELECT * FROM {table} NOT INDEXED")):
            raise DamagedError("a record in it cannot be read")


def has_every_row(backup: Path) -> bool:
    """Return whether all the chats, turns and notes of a backup can be read."""
    try:
        with explaining(backup), contextlib.closing(connect(backup)) as db:
            require_sound_rows(db)
    except DamagedError:
        return False
    return True
