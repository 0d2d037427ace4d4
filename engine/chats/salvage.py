"""Gather what can be read from a damaged history and its backups, and write it into a new history.

The rows are copied as they are stored, so fields that only a later release knows survive.
"""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine.base.progress import Progress, Reporter
from engine.chats import search_words
from engine.chats.branches import mended
from engine.chats.pages import Pages
from engine.chats.records import Turn, decode_record, title_for
from engine.chats.soundness import TABLE_OF_WIDTH, is_sound_row, widened

_PAGES_PER_REPORT = 500
_COMMIT_INTERVAL_S = 0.2
_TABLES = """
    CREATE TABLE chats (number, id PRIMARY KEY, title, created, updated, pinned, settings, leaf, folder, trashed);
    CREATE TABLE turns (number, chat, id, writer, json, PRIMARY KEY (chat, id));
    CREATE TABLE notes (kind, name, json, PRIMARY KEY (kind, name));
"""


class Salvage:
    """The rows that were found. They are kept in a temporary file, so a history of any size needs little memory."""

    def __init__(self) -> None:
        self._found = sqlite3.connect("")
        self._found.executescript(_TABLES)

    def close(self) -> None:
        self._found.close()

    def read(self, files: Sequence[Path], report: Reporter) -> None:
        """Take the sound rows of these files. A row replaces the same row of a file before it."""
        for index, path in enumerate(files):
            with Pages(path) as pages:
                for number in range(pages.count):
                    if number % _PAGES_PER_REPORT == 0:
                        percent = 100 * (index * pages.count + number) // (len(files) * pages.count)
                        report(Progress("Reading the damaged history", percent, 100))
                    self._take_rows(pages, number + 1)

    def chats_without_turns(self) -> int:
        """Return of how many chats only the title was found."""
        query = "SELECT count(*) FROM chats WHERE NOT EXISTS (SELECT 1 FROM turns WHERE chat = chats.id)"
        return int(self._found.execute(query).fetchone()[0])

    def write(self, db: sqlite3.Connection, report: Reporter) -> int:
        """Add the chats that `db` still lacks, committing as it goes, and return how many it then has."""
        oldest_first = "SELECT chat FROM turns GROUP BY chat ORDER BY max(number)"
        chat_ids = [chat_id for (chat_id,) in self._found.execute(oldest_first)]
        written = {chat_id for (chat_id,) in db.execute("SELECT id FROM chats")}
        waiting = [chat_id for chat_id in reversed(chat_ids) if chat_id not in written]
        while waiting:
            report(Progress("Rescuing chats", len(chat_ids) - len(waiting), len(chat_ids)))
            commit_at_s = time.monotonic() + _COMMIT_INTERVAL_S
            db.execute("BEGIN")
            with db:
                self._write_chat(db, waiting.pop())
                while waiting and time.monotonic() < commit_at_s:
                    self._write_chat(db, waiting.pop())
        db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", self._found.execute("SELECT * FROM notes"))
        return len(chat_ids)

    def _take_rows(self, pages: Pages, number: int) -> None:
        for rowid, row in pages.rows(number, TABLE_OF_WIDTH):
            if is_sound_row(table := TABLE_OF_WIDTH[len(row)], row):
                values = row if table == "notes" else (rowid, *widened(row)[1:])
                self._found.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    def _write_chat(self, db: sqlite3.Connection, chat_id: str) -> None:
        query = "SELECT id, writer, json FROM turns WHERE chat = ? ORDER BY number"
        rows = {turn_id: (writer, stored) for turn_id, writer, stored in self._found.execute(query, (chat_id,))}
        found = {turn_id: decode_record(stored, Turn) for turn_id, (_, stored) in rows.items()}
        turns = mended(list(found.values()))
        for turn in turns:
            writer, stored = rows[turn.id]
            if turn is not found[turn.id]:
                stored = msgspec.json.encode(msgspec.json.decode(stored) | {"parent": turn.parent}).decode()
            added = db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?)", (chat_id, turn.id, writer, stored))
            search_words.add_to_index(db, "turn_words", added.lastrowid, turn.searchable_text())
        query = "SELECT title, created, updated, pinned, settings, leaf, folder, trashed FROM chats WHERE id = ?"
        made_up = title_for(turns[0]), turns[0].created, turns[-1].created, False, "{}", None, "", None
        chat = self._found.execute(query, (chat_id,)).fetchone() or made_up
        title, created, updated, pinned, settings, leaf, *place = chat
        if turns[-1].created > updated:  # the chat's own row is from a backup that lacks its last turns
            updated, leaf = turns[-1].created, turns[-1].id
        values = chat_id, title, created, updated, pinned, settings, leaf, *place
        added = db.execute("INSERT INTO chats VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        search_words.add_to_index(db, "title_words", added.lastrowid, title)
