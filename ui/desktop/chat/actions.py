"""What can be done with a chat as a whole: rename, pin, delete with undo, export and import."""

from __future__ import annotations  # so that the export code is imported only when it is used

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QStandardPaths, Signal
from PySide6.QtWidgets import QMenu, QWidget

from engine import chats
from engine.base import UserError, off_loop
from engine.chats import Chat, ChatEntry, Draft, clean_title
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import add_action


class ChatActions(QObject):
    said = Signal(str, bool)  # what was done, and whether `undo` takes it back

    def __init__(self, state: ChatState, parent: QWidget) -> None:
        super().__init__(parent)
        self._state, self._controller, self._parent = state, state.controller, parent
        self._deleted: list[tuple[Chat, Draft]] = []  # kept only in memory, so they are gone with the window

    def fill_menu(self, chat: ChatEntry | Chat | None, menu: QMenu) -> None:
        """Add the actions for one chat, if there is one, and those for all chats."""
        if chat:
            add_action(menu, "Rename…", partial(self.ask_to_rename, chat))
            add_action(menu, "Unpin" if chat.pinned else "Pin", partial(self._change, chat.id, pinned=not chat.pinned))
            add_action(menu, "Export as Markdown…", partial(self.ask_to_export, chat, "markdown"))
            add_action(menu, "Export as JSON…", partial(self.ask_to_export, chat, "json"))
            add_action(menu, "Delete", partial(self.delete, chat.id))
            menu.addSeparator()
        if self._deleted:
            add_action(menu, f"Undo deleting “{self._deleted[-1][0].title}”", self.undo)
        add_action(menu, "Export all as Markdown…", partial(self.ask_to_export, None, "markdown"))
        add_action(menu, "Export all as JSON…", partial(self.ask_to_export, None, "json"))
        add_action(menu, "Import…", lambda: dialogs.choose_file(self._parent, "Import a JSON export", self.import_file))

    def ask_to_rename(self, chat: ChatEntry | Chat) -> None:
        def rename(title: str) -> None:
            self._change(chat.id, title=clean_title(title) or chat.title)

        dialogs.ask_text(self._parent, "Rename chat", "Title", chat.title, rename)

    def delete(self, chat_id: str) -> None:
        """Delete a chat from the disk for good. `undo` can bring it back for as long as the window is open."""
        state = self._state

        async def work() -> None:
            if state.writing_in and state.writing_in.chat.id == chat_id:
                await state.finish_turn()
            if state.conversation.chat.id == chat_id:
                await state.open_now(None)
            with contextlib.suppress(UserError):  # deleting has to work on a full disk too
                await state.notes.flush()  # so that no save that is under way brings its draft back
            chat, draft = await off_loop(state.history.load, chat_id), await state.notes.draft(chat_id)
            self.said.emit(f"Deleting “{chat.title}”…", False)  # which takes seconds in a very large history
            try:
                warnings = await off_loop(state.history.delete, chat_id)
            except (UserError, OSError):
                self.said.emit("", False)
                raise
            state.notes.set_draft(chat_id, Draft())
            self._deleted.append((chat, draft))
            state.listing_changed.emit()
            self.said.emit(f"Deleted “{chat.title}”", True)
            if warnings:
                self._controller.problem.emit("\n".join(warnings))

        state.in_order(work)

    def undo(self) -> None:
        """Bring back the chat that was deleted last."""
        state = self._state

        async def work() -> None:
            if not self._deleted:
                return
            chat, draft = self._deleted[-1]
            await off_loop(state.history.merge, [chat])
            self._deleted.pop()
            state.notes.set_draft(chat.id, draft)
            await state.open_now(chat.id)
            state.listing_changed.emit()
            self.said.emit(f"Restored “{chat.title}”", False)

        state.in_order(work)

    def ask_to_export(self, chat: ChatEntry | Chat | None, kind: chats.ExportFormat) -> None:
        """Ask where to save a chat, or all chats if `chat` is None."""
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        name = chats.export_file_name(chat.title if chat else "all", kind)
        start = Path(folder, name) if Path(folder).is_dir() else Path.home() / name
        dialogs.choose_target(self._parent, "Export", str(start), partial(self.export, chat.id if chat else None, kind))

    def export(self, chat_id: str | None, kind: chats.ExportFormat, path: Path) -> None:
        history, opened = self._state.history, self._state.conversation.chat

        def work() -> str:
            if chat_id is None:
                found = chats.load_all(history)
            else:  # on a full disk, the open chat may have more than the history does
                found = [opened if chat_id == opened.id else history.load(chat_id)]
            chats.write_export(found, path, kind)
            return f"Exported to {path}"

        self._in_background("Exporting…", work)

    def import_file(self, path: Path) -> None:
        def work() -> str:
            found = chats.read_export(path)
            return chats.import_summary(chats.import_chats(self._state.history, found, lambda _: None), len(found))

        self._in_background("Importing…", work)

    def _in_background(self, label: str, work: Callable[[], str]) -> None:
        """Show `label` while `work` runs on a thread, and then the sentence that it returns."""

        async def run() -> None:
            result = ""
            self.said.emit(label, False)
            try:
                result = await off_loop(work)
            finally:
                self.said.emit(result, False)
                self._state.listing_changed.emit()

        self._controller.spawn(run())

    def _change(self, chat_id: str, **fields: str | bool) -> None:
        state = self._state

        async def work() -> None:
            in_memory = (each for each in (state.conversation, state.writing_in) if each and each.chat.id == chat_id)
            if conversation := next(in_memory, None):
                await conversation.change(**fields)
            else:
                await off_loop(state.history.change, chat_id, **fields)
            state.changed.emit()
            state.listing_changed.emit()

        state.in_order(work)
