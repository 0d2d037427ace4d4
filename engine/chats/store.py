"""The history: the store of chats, drafts and presets, which any thread or process may use at any time.

Each call is one transaction. It can wait for the disk or for another process, so never make one on the event loop.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from engine.base import paths
from engine.base.errors import UsageError, UserError
from engine.chats import search_words
from engine.chats.database import Database, ProgressListener, while_busy
from engine.chats.erasing import delete_rows, erase_chat
from engine.chats.records import Chat, ChatEntry, ChatSettings, Turn, decode_record
from engine.chats.rescue import damaged_copies
from engine.chats.schema import purge_deleted_words
from engine.chats.writers import is_at_work, this_writer

T = TypeVar("T")
NoteKind = Literal["draft", "preset", "window"]
_ENTRY = "chats.id, title, updated, pinned"


class UnknownChatError(UserError):
    pass


def history_path() -> Path:
    return paths.home() / "history.sqlite"


class History:
    """The history in the file `path`, or in memory if that is None.

    A file that turns out to be damaged is rescued, `on_problem` is told, and the call is made again. `on_progress`
    follows such long work, on the thread that does it, and gets None when it is over. `erase_copies` removes a deleted
    chat's text from other files.
    """

    def __init__(
        self,
        path: Path | None,
        on_problem: Callable[[str], object] = lambda _: None,
        erase_copies: Callable[[Chat], object] = lambda _: None,
    ) -> None:
        self.on_progress: ProgressListener = lambda _: None
        self._database = Database(path, on_problem, lambda progress: self.on_progress(progress))
        self._erase_copies = erase_copies

    def close(self) -> None:
        """Close the file, and back it up if that is due."""
        self._database.close()

    def back_up(self) -> None:
        """Back up the history if that is due, for a program that keeps it open for long."""
        self._database.back_up()

    def work_unsaved_if_read_only(self) -> bool:
        """Let a read-only history take changes, which are lost on closing, and return whether it is read-only."""
        self.revision()  # which opens the file
        if self._database.is_read_only:
            self._database.accept_unsaved_changes()
        return self._database.is_read_only

    def recover(self) -> None:
        """Mark as interrupted, and make searchable, the replies of processes that died while writing them."""
        query = "SELECT chat, writer, json FROM turns WHERE writer IS NOT NULL"
        unfinished = self._read(lambda db: [(chat, _turn(*row)) for chat, *row in db.execute(query)])
        for chat_id, turn in unfinished:
            if turn.state == "interrupted":
                with contextlib.suppress(UserError):  # on a full disk, it still reads as interrupted
                    self.save_turn(chat_id, turn)

    def revision(self) -> int:
        """Return a number that changes whenever another process has written to the history."""
        return self._read(lambda db: int(db.execute("PRAGMA data_version").fetchone()[0]))

    def entries(self, limit: int = -1) -> list[ChatEntry]:
        """List the chats: the pinned ones first, and then the newest first."""
        query = f"SELECT {_ENTRY} FROM chats ORDER BY pinned DESC, updated DESC LIMIT ?"
        return self._read(lambda db: [_entry(*row) for row in db.execute(query, (limit,))])

    def search(self, query: str, limit: int) -> list[ChatEntry]:
        """List the chats that match: those with a hit in the title first, then by their newest hit in any branch."""
        if len(query) > search_words.QUERY_LIMIT_CHARACTERS:
            raise UsageError(f"A search takes at most {search_words.QUERY_LIMIT_CHARACTERS} characters. Shorten it.")
        return self._read(lambda db: _search(db, query, limit)) if search_words.match_expression(query) else []

    def load(self, chat_id: str) -> Chat:
        def work(db: sqlite3.Connection) -> Chat:
            query = "SELECT title, created, updated, pinned, settings, leaf FROM chats WHERE id = ?"
            if not (row := chat_id.isascii() and db.execute(query, (chat_id,)).fetchone()):
                raise UnknownChatError(f"There is no chat with the id {chat_id!r}. See 'dmlchat chats list'.")
            title, created, updated, pinned, settings, leaf = row
            rows = db.execute("SELECT writer, json FROM turns WHERE chat = ? ORDER BY number", (chat_id,))
            return Chat(
                id=chat_id, title=title, created=created, updated=updated, pinned=bool(pinned), leaf=leaf,
                settings=decode_record(settings, ChatSettings), turns=[_turn(*row) for row in rows],
            )  # fmt: skip

        return self._read(work)

    def merge(self, chats: Sequence[Chat]) -> int:
        """Add the chats and the turns that are missing, and overwrite none. Returns how many chats gained anything."""
        return self._write(lambda db: sum(_merge(db, chat) for chat in chats))

    def change(self, chat_id: str, **fields: str | bool | ChatSettings | None) -> None:
        """Change some fields of a chat. Only those are written, as another process may have changed the others."""

        def work(db: sqlite3.Connection) -> None:
            for name, value in fields.items():
                stored = _settings_json(db, chat_id, value) if isinstance(value, ChatSettings) else value
                db.execute(f"UPDATE chats SET {name} = ? WHERE id = ?", (stored, chat_id))
            if isinstance(title := fields.get("title"), str):
                for (number,) in db.execute("SELECT number FROM chats WHERE id = ?", (chat_id,)).fetchall():
                    search_words.add_to_index(db, "title_words", number, title)

        self._write(work)

    def save_turn(self, chat_id: str, turn: Turn) -> None:
        """Save a turn that is being written. Once it has been saved as finished, a late earlier save is ignored."""

        def work(db: sqlite3.Connection) -> None:
            query = "SELECT number FROM turns WHERE chat = ? AND id = ? AND writer IS NOT NULL"
            for (number,) in db.execute(query, (chat_id, turn.id)).fetchall():
                db.execute("UPDATE turns SET writer = ?, json = ? WHERE number = ?", (*_columns(turn), number))
                if turn.state != "writing":
                    search_words.add_to_index(db, "turn_words", number, turn.searchable_text())

        self._write(work)

    def remove_turn(self, chat_id: str, turn_id: str) -> None:
        """Remove one turn, and its chat too if that was the only one."""

        def work(db: sqlite3.Connection) -> None:
            delete_rows(db, "turns", "turn_words", "chat = ? AND id = ?", chat_id, turn_id)
            delete_rows(
                db, "chats", "title_words", "id = ? AND NOT EXISTS (SELECT 1 FROM turns WHERE chat = chats.id)", chat_id
            )

        self._write(work)

    def delete(self, chat_id: str) -> list[str]:
        """Delete a chat for good: from the history, its search indexes, its backups, and the runs kept for reports.

        The copies go first, so that after an interruption the chat is still listed and can be deleted again. Returns a
        warning for each file that may still hold some of its text.
        """
        with contextlib.suppress(UnknownChatError):
            chat = self.load(chat_id)
            self._database.require_writable()
            self._erase_copies(chat)
        self._database.erase_from_backups(chat_id)
        self._write(lambda db: erase_chat(db, chat_id))
        warnings = self._database.erase_from_backups(chat_id)  # again, as another process may have just made one
        try:  # apart from the deletion itself, which has to work on a full disk too
            self._write(purge_deleted_words)
            while_busy(self._database.rebuild)
            while_busy(self._database.empty_log)
        except UserError as error:
            warnings.append(f"Traces of this chat stay in the history's file until you delete another. {error}")
        return warnings + [
            f"{copy}, a damaged copy of the history, may still hold this chat. Delete it if you no longer need it."
            for copy in (damaged_copies(self._database.path) if self._database.path else [])
        ]

    def note(self, kind: NoteKind, name: str, shape: type[T]) -> T | None:
        """Return a note: a draft, a preset, or the chat that the window had open. None means that there is none."""

        def work(db: sqlite3.Connection) -> T | None:
            row = db.execute("SELECT json FROM notes WHERE kind = ? AND name = ?", (kind, name)).fetchone()
            return decode_record(row[0], shape) if row else None

        return self._read(work)

    def note_names(self, kind: NoteKind) -> list[str]:
        query = "SELECT name FROM notes WHERE kind = ? ORDER BY name COLLATE NOCASE"
        return self._read(lambda db: [name for (name,) in db.execute(query, (kind,))])

    def set_note(self, kind: NoteKind, name: str, value: object) -> None:
        """Save a note, or remove it if `value` is None."""
        if value is None:
            self._write(lambda db: db.execute("DELETE FROM notes WHERE kind = ? AND name = ?", (kind, name)))
        else:
            self._write(lambda db: db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (kind, name, _json(value))))

    def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return while_busy(lambda: self._database.run(work, write=False))

    def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return while_busy(lambda: self._database.run(work, write=True))


def _merge(db: sqlite3.Connection, chat: Chat) -> bool:
    values = chat.id, chat.title, chat.created, chat.updated, chat.pinned, _json(chat.settings), chat.leaf
    added = db.execute("INSERT OR IGNORE INTO chats VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", values)
    if added.rowcount:
        search_words.add_to_index(db, "title_words", added.lastrowid, chat.title)
    known = {turn_id for (turn_id,) in db.execute("SELECT id FROM turns WHERE chat = ?", (chat.id,))}
    missing = [turn for turn in chat.turns if turn.id not in known]
    for turn in missing:
        row = db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?)", (chat.id, turn.id, *_columns(turn)))
        search_words.add_to_index(db, "turn_words", row.lastrowid, turn.searchable_text())
    if missing:
        db.execute(
            "UPDATE chats SET leaf = ?, updated = max(updated, ?) WHERE id = ?", (chat.leaf, chat.updated, chat.id)
        )
    return bool(added.rowcount or missing)


def _settings_json(db: sqlite3.Connection, chat_id: str, settings: ChatSettings) -> str:
    """Return a chat's new settings as JSON, with those stored ones that only a later release knows."""
    row = db.execute("SELECT settings FROM chats WHERE id = ?", (chat_id,)).fetchone()
    stored = msgspec.json.decode(row[0], type=dict[str, Any]) if row else {}
    unknown = {name: value for name, value in stored.items() if name not in ChatSettings.__struct_fields__}
    return _json(unknown | msgspec.to_builtins(settings))


def _search(db: sqlite3.Connection, query: str, limit: int) -> list[ChatEntry]:
    expression = search_words.match_expression(query)
    in_titles = f"""SELECT {_ENTRY} FROM title_words JOIN chats ON number = title_words.rowid
        WHERE title_words MATCH ? ORDER BY updated DESC LIMIT ?"""
    found = {row[0]: _entry(*row) for row in db.execute(in_titles, (expression, limit))}
    in_turns = f"""SELECT turns.number, {_ENTRY} FROM turn_words JOIN turns ON turns.number = turn_words.rowid
        JOIN chats ON chats.id = chat WHERE turn_words MATCH ? ORDER BY turn_words.rowid DESC"""
    seen: set[str] = set()
    for number, *row in db.execute(in_turns, (expression,)):
        if row[0] not in seen and (row[0] in found or len(found) < limit):
            turn = _turn(None, db.execute("SELECT json FROM turns WHERE number = ?", (number,)).fetchone()[0])
            (words,) = db.execute("SELECT CAST(words AS BLOB) FROM turn_words WHERE rowid = ?", (number,)).fetchone()
            excerpt = search_words.excerpt(query, turn.searchable_text(), words)
            found[row[0]] = _entry(*row, turn=turn.id, excerpt=excerpt)
        seen.add(row[0])
        if len(seen) >= limit:
            break
    return list(found.values())


def _entry(*row: Any, **hit: Any) -> ChatEntry:
    chat_id, title, updated, pinned = row
    return ChatEntry(chat_id, title, updated, bool(pinned), **hit)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _columns(turn: Turn) -> tuple[str | None, str]:
    return this_writer() if turn.state == "writing" else None, _json(turn.stored())


def _turn(writer: str | None, stored: str) -> Turn:
    turn = decode_record(stored, Turn)
    if turn.state == "writing" and not is_at_work(writer):
        turn.state = "interrupted"
    return turn
