"""The SQL that removes chats and turns, from the history and from its backups."""

import contextlib
import sqlite3
from pathlib import Path

from engine.base.sqlite import Connection
from engine.chats.schema import purge_deleted_words


def delete_rows(db: sqlite3.Connection, table: str, index: str, condition: str, *values: str) -> None:
    """Delete the rows of `table` that meet a condition, and their words in the search index."""
    db.execute(f"DELETE FROM {index} WHERE rowid IN (SELECT number FROM {table} WHERE {condition})", values)
    db.execute(f"DELETE FROM {table} WHERE {condition}", values)


def erase_chat(db: sqlite3.Connection, chat_id: str) -> None:
    delete_rows(db, "turns", "turn_words", "chat = ?", chat_id)
    delete_rows(db, "chats", "title_words", "id = ?", chat_id)
    db.execute("DELETE FROM notes WHERE kind = 'draft' AND name = ?", (chat_id,))


def erase_from_backup(backup: Path, chat_id: str) -> None:
    """Take a chat out of a backup, which stays at its own format. Every format has the columns used here.

    The draft of a new chat goes too, because it may have become this chat's first message after the backup was made.
    """
    query = "SELECT 1 FROM chats WHERE id = ? UNION SELECT 1 FROM notes WHERE kind = 'draft' AND name IN (?, '')"
    with contextlib.closing(sqlite3.connect(backup, factory=Connection)) as db:
        if db.execute(query, (chat_id, chat_id)).fetchall():
            db.execute("PRAGMA secure_delete = ON")
            with db:
                erase_chat(db, chat_id)
                db.execute("DELETE FROM notes WHERE kind = 'draft' AND name = ''")
                purge_deleted_words(db)
            db.execute("VACUUM")
