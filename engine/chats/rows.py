"""Turn the history's records into rows and back, and run the queries that take more than one statement."""

import sqlite3
from typing import Any

import msgspec

from engine.chats import search_words
from engine.chats.erasing import delete_rows
from engine.chats.records import Chat, ChatEntry, ChatSettings, Turn, decode_record
from engine.chats.writers import is_at_work, this_writer

ENTRY = "chats.id, title, updated, pinned, folder, trashed"


def merge_chat(db: sqlite3.Connection, chat: Chat) -> bool:
    values = chat.id, chat.title, chat.created, chat.updated, chat.pinned, as_json(chat.settings), chat.leaf
    added = db.execute(
        "INSERT OR IGNORE INTO chats VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)", (*values, chat.folder)
    )
    restored = db.execute("UPDATE chats SET trashed = NULL WHERE id = ? AND trashed IS NOT NULL", (chat.id,))
    if added.rowcount:
        search_words.add_to_index(db, "title_words", added.lastrowid, chat.title)
    known = {turn_id for (turn_id,) in db.execute("SELECT id FROM turns WHERE chat = ?", (chat.id,))}
    missing = [turn for turn in chat.turns if turn.id not in known]
    for turn in missing:
        row = db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?)", (chat.id, turn.id, *turn_columns(turn)))
        search_words.add_to_index(db, "turn_words", row.lastrowid, turn.searchable_text())
    if missing:
        db.execute(
            "UPDATE chats SET leaf = ?, updated = max(updated, ?) WHERE id = ?", (chat.leaf, chat.updated, chat.id)
        )
    return bool(added.rowcount or restored.rowcount or missing)


def remove_turn(db: sqlite3.Connection, chat_id: str, turn_id: str) -> None:
    """Remove a turn. Those that followed it then follow its parent."""
    query = "SELECT json_extract(json, '$.parent') FROM turns WHERE chat = ? AND id = ?"
    for (parent,) in db.execute(query, (chat_id, turn_id)).fetchall():
        db.execute(
            "UPDATE turns SET json = json_set(json, '$.parent', ?) "
            "WHERE chat = ? AND json_extract(json, '$.parent') = ?",
            (parent, chat_id, turn_id),
        )
    delete_rows(db, "turns", "turn_words", "chat = ? AND id = ?", chat_id, turn_id)
    delete_rows(
        db, "chats", "title_words", "id = ? AND NOT EXISTS (SELECT 1 FROM turns WHERE chat = chats.id)", chat_id
    )


def settings_json(db: sqlite3.Connection, chat_id: str, settings: ChatSettings) -> str:
    """Return a chat's new settings as JSON, with those stored ones that only a later release knows."""
    row = db.execute("SELECT settings FROM chats WHERE id = ?", (chat_id,)).fetchone()
    stored = msgspec.json.decode(row[0], type=dict[str, Any]) if row else {}
    unknown = {name: value for name, value in stored.items() if name not in ChatSettings.__struct_fields__}
    return as_json(unknown | msgspec.to_builtins(settings))


def search_chats(db: sqlite3.Connection, query: str, limit: int) -> list[ChatEntry]:
    expression = search_words.match_expression(query)
    in_titles = f"""SELECT {ENTRY} FROM title_words JOIN chats ON number = title_words.rowid
        WHERE title_words MATCH ? AND trashed IS NULL ORDER BY updated DESC LIMIT ?"""
    found = {row[0]: entry_of(*row) for row in db.execute(in_titles, (expression, limit))}
    in_turns = f"""SELECT turns.number, {ENTRY} FROM turn_words JOIN turns ON turns.number = turn_words.rowid
        JOIN chats ON chats.id = chat WHERE turn_words MATCH ? AND trashed IS NULL ORDER BY turn_words.rowid DESC"""
    seen: set[str] = set()
    for number, *row in db.execute(in_turns, (expression,)):
        if row[0] not in seen and (row[0] in found or len(found) < limit):
            turn = turn_of(None, db.execute("SELECT json FROM turns WHERE number = ?", (number,)).fetchone()[0])
            (words,) = db.execute("SELECT CAST(words AS BLOB) FROM turn_words WHERE rowid = ?", (number,)).fetchone()
            excerpt = search_words.excerpt(query, turn.searchable_text(), words)
            found[row[0]] = entry_of(*row, turn=turn.id, excerpt=excerpt)
        seen.add(row[0])
        if len(seen) >= limit:
            break
    return list(found.values())


def entry_of(*row: Any, **hit: Any) -> ChatEntry:
    chat_id, title, updated, pinned, folder, trashed = row
    return ChatEntry(chat_id, title, updated, bool(pinned), folder=folder, trashed=trashed, **hit)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def turn_columns(turn: Turn) -> tuple[str | None, str]:
    return this_writer() if turn.state == "writing" else None, as_json(turn.stored())


def turn_of(writer: str | None, stored: str) -> Turn:
    turn = decode_record(stored, Turn)
    if turn.state == "writing" and not is_at_work(writer):
        turn.state = "interrupted"
    return turn
