"""The history: the store of chats, drafts and presets, which any thread or process may use at any time.

Each call is one transaction. It can wait for the disk or for another process, so never make one on the event loop.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from engine.base import paths
from engine.base.errors import UsageError, UserError
from engine.chats import search_words
from engine.chats.database import Database, ProgressListener, while_busy
from engine.chats.erasing import erase_chat
from engine.chats.records import Chat, ChatEntry, ChatSettings, Turn, decode_record
from engine.chats.rescue import damaged_copies
from engine.chats.rows import (
    ENTRY,
    as_json,
    entry_of,
    merge_chat,
    remove_turn,
    search_chats,
    settings_json,
    turn_columns,
    turn_of,
)
from engine.chats.schema import purge_deleted_words

T = TypeVar("T")
NoteKind = Literal["draft", "preset", "window"]
TRASH_DAYS = 30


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
        unfinished = self._read(lambda db: [(chat, turn_of(*row)) for chat, *row in db.execute(query)])
        for chat_id, turn in unfinished:
            if turn.state == "interrupted":
                with contextlib.suppress(UserError):  # on a full disk, it still reads as interrupted
                    self.save_turn(chat_id, turn)

    def revision(self) -> int:
        """Return a number that changes whenever another process has written to the history."""
        return self._read(lambda db: int(db.execute("PRAGMA data_version").fetchone()[0]))

    def entries(self, limit: int = -1, folder: str | None = None) -> list[ChatEntry]:
        """List the chats outside the trash: the pinned ones first, and then the newest first.

        Given a `folder`, list only its chats. The empty name stands for those in no folder, and all the pinned ones.
        """
        place = (
            "?1 IS NULL" if folder is None else "folder = ?1 AND folder != ''" if folder else "(folder = ?1 OR pinned)"
        )
        query = (
            f"SELECT {ENTRY} FROM chats WHERE trashed IS NULL AND {place} ORDER BY pinned DESC, updated DESC LIMIT ?2"
        )
        return self._read(lambda db: [entry_of(*row) for row in db.execute(query, (folder, limit))])

    def folders(self) -> dict[str, int]:
        """Return how many chats each folder has. A folder exists for as long as a chat is in it."""
        query = "SELECT folder, count(*) FROM chats WHERE folder != '' AND trashed IS NULL GROUP BY folder"
        return self._read(lambda db: dict(sorted(db.execute(query), key=lambda row: row[0].casefold())))

    def rename_folder(self, name: str, new_name: str) -> None:
        """Move every chat of a folder to another, or with the empty name to none."""
        self._write(lambda db: db.execute("UPDATE chats SET folder = ? WHERE folder = ?", (new_name, name)))

    def trashed(self) -> list[ChatEntry]:
        """List the chats in the trash, the one that was moved there last first."""
        query = f"SELECT {ENTRY} FROM chats WHERE trashed IS NOT NULL ORDER BY trashed DESC"
        return self._read(lambda db: [entry_of(*row) for row in db.execute(query)])

    def set_trashed(self, chat_id: str, is_trashed: bool) -> ChatEntry:
        """Move a chat to the trash, or back from it."""

        def work(db: sqlite3.Connection) -> ChatEntry:
            query = (
                f"UPDATE chats SET trashed = CASE WHEN ? THEN coalesce(trashed, ?) END WHERE id = ? RETURNING {ENTRY}"
            )
            if not (rows := chat_id.isascii() and db.execute(query, (is_trashed, time.time(), chat_id)).fetchall()):
                raise _unknown(chat_id)
            return entry_of(*rows[0])

        return self._write(work)

    def delete_expired(self) -> list[str]:
        """Delete for good what has been in the trash for TRASH_DAYS, and return warnings."""
        oldest_s = time.time() - TRASH_DAYS * 24 * 60 * 60
        expired = [entry.id for entry in self.trashed() if entry.trashed and entry.trashed < oldest_s]
        with contextlib.suppress(UserError, OSError):  # as in a read-only folder; the next start tries again
            return self.delete(*expired) if expired else []
        return []

    def search(self, query: str, limit: int) -> list[ChatEntry]:
        """List the chats that match: those with a hit in the title first, then by their newest hit in any branch."""
        if len(query) > search_words.QUERY_LIMIT_CHARACTERS:
            raise UsageError(f"A search takes at most {search_words.QUERY_LIMIT_CHARACTERS} characters. Shorten it.")
        return self._read(lambda db: search_chats(db, query, limit)) if search_words.match_expression(query) else []

    def load(self, chat_id: str, *, even_if_trashed: bool = False) -> Chat:
        def work(db: sqlite3.Connection) -> Chat:
            query = "SELECT title, created, updated, pinned, settings, leaf, folder, trashed FROM chats WHERE id = ?"
            if not (row := chat_id.isascii() and db.execute(query, (chat_id,)).fetchone()):
                raise _unknown(chat_id)
            title, created, updated, pinned, settings, leaf, folder, trashed = row
            if trashed and not even_if_trashed:
                raise UnknownChatError(f"“{title}” is in the trash. To bring it back: dmlchat chats restore {chat_id}")
            rows = db.execute("SELECT writer, json FROM turns WHERE chat = ? ORDER BY number", (chat_id,))
            return Chat(
                id=chat_id, title=title, created=created, updated=updated, pinned=bool(pinned), leaf=leaf,
                settings=decode_record(settings, ChatSettings), turns=[turn_of(*row) for row in rows], folder=folder,
            )  # fmt: skip

        return self._read(work)

    def merge(self, chats: Sequence[Chat]) -> int:
        """Add the chats and the turns that are missing or in the trash, and overwrite none.

        Returns how many chats gained anything.
        """
        return self._write(lambda db: sum(merge_chat(db, chat) for chat in chats))

    def change(self, chat_id: str, **fields: str | bool | ChatSettings | None) -> None:
        """Change some fields of a chat. Only those are written, as another process may have changed the others."""

        def work(db: sqlite3.Connection) -> None:
            for name, value in fields.items():
                stored = settings_json(db, chat_id, value) if isinstance(value, ChatSettings) else value
                db.execute(f"UPDATE chats SET {name} = ? WHERE id = ?", (stored, chat_id))
            if isinstance(title := fields.get("title"), str):
                for (number,) in db.execute("SELECT number FROM chats WHERE id = ?", (chat_id,)).fetchall():
                    search_words.add_to_index(db, "title_words", number, title)

        self._write(work)

    def save_turn(self, chat_id: str, turn: Turn, *, even_if_finished: bool = False) -> None:
        """Save a turn that is being written. Once it has been saved as finished, a late earlier save is ignored."""

        def work(db: sqlite3.Connection) -> None:
            query = "SELECT number FROM turns WHERE chat = ? AND id = ? AND (writer IS NOT NULL OR ?)"
            for (number,) in db.execute(query, (chat_id, turn.id, even_if_finished)).fetchall():
                db.execute("UPDATE turns SET writer = ?, json = ? WHERE number = ?", (*turn_columns(turn), number))
                if turn.state != "writing":
                    search_words.add_to_index(db, "turn_words", number, turn.searchable_text())

        self._write(work)

    def remove_turn(self, chat_id: str, turn_id: str) -> None:
        """Remove one turn, and its chat too if that was the only one."""
        self._write(lambda db: remove_turn(db, chat_id, turn_id))

    def delete(self, *chat_ids: str) -> list[str]:
        """Delete chats for good: from the history, its search indexes, its backups, and the runs kept for reports.

        The copies go first, so that after an interruption a chat is still listed and can be deleted again. Returns a
        warning for each file that may still hold some of its text.
        """
        warnings = [warning for chat_id in chat_ids for warning in self._erase(chat_id)]
        try:  # apart from the deletion itself, which has to work on a full disk too
            self._write(purge_deleted_words)
            while_busy(self._database.rebuild)
            while_busy(self._database.empty_log)
        except UserError as error:
            warnings.append(f"Traces of this chat stay in the history's file until you delete another. {error}")
        return list(dict.fromkeys(warnings)) + [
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
            self._write(lambda db: db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (kind, name, as_json(value))))

    def _erase(self, chat_id: str) -> list[str]:
        with contextlib.suppress(UnknownChatError):
            chat = self.load(chat_id, even_if_trashed=True)
            self._database.require_writable()
            self._erase_copies(chat)
        self._database.erase_from_backups(chat_id)
        self._write(lambda db: erase_chat(db, chat_id))
        return self._database.erase_from_backups(chat_id)  # again, as another process may have just made one

    def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return while_busy(lambda: self._database.run(work, write=False))

    def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return while_busy(lambda: self._database.run(work, write=True))


def _unknown(chat_id: str) -> UnknownChatError:
    return UnknownChatError(f"There is no chat with the id {chat_id!r}. See 'dmlchat chats list'.")
