"""What can be done with a chat as a whole: rename, pin, delete with undo, export and import."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QStandardPaths, Signal
from PySide6.QtWidgets import QMenu, QWidget

from engine.base.background import in_thread
from engine.chats import exchange
from engine.chats.records import Chat, ChatEntry, Draft, clean_title
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import add_action


class ChatActions(QObject):
    said = Signal(str, bool)  # what was done, and whether `undo` takes it back

    def __init__(self, state: ChatState, parent: QWidget) -> None:
        super().__init__(parent)
        self._state, self._controller, self._parent = state, state.controller, parent
        self._deleted: list[tuple[Chat, Draft | None]] = []  # only here, so they are gone with the window

    def fill_menu(self, chat: ChatEntry | Chat | None, menu: QMenu) -> None:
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
        async def work() -> None:
            state, history = self._state, self._state.history
            if state.writing_in and state.writing_in.chat.id == chat_id:
                await state.finish_turn()
            if state.conversation.chat.id == chat_id:
                state.open(None)
            chat, draft = history.load(chat_id), history.note("draft", chat_id, Draft)
            history.delete(chat_id)
            self._deleted.append((chat, draft))
            state.listing_changed.emit()
            self.said.emit(f"Deleted “{chat.title}”", True)

        self._controller.spawn(work())

    def undo(self) -> None:
        if not self._deleted:
            return
        with self._controller.reporting():
            state, (chat, draft) = self._state, self._deleted[-1]
            state.history.merge([chat])
            state.history.set_note("draft", chat.id, draft)
            self._deleted.pop()
            state.open(chat.id)
            state.listing_changed.emit()
            self.said.emit(f"Restored “{chat.title}”", False)

    def ask_to_export(self, chat: ChatEntry | Chat | None, kind: exchange.ExportFormat) -> None:
        """Without a `chat`, all of them."""
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        name = exchange.export_file_name(chat.title if chat else "all", kind)
        start = Path(folder, name) if Path(folder).is_dir() else Path.home() / name
        dialogs.choose_target(self._parent, "Export", str(start), partial(self.export, chat.id if chat else None, kind))

    def export(self, chat_id: str | None, kind: exchange.ExportFormat, path: Path) -> None:
        history, opened = self._state.history, self._state.conversation.chat

        def work() -> str:
            if chat_id is None:
                chats = exchange.load_all(history)
            else:  # the open one may have more than a full disk could take
                chats = [opened if chat_id == opened.id else history.load(chat_id)]
            exchange.write_export(chats, path, kind)
            return f"Exported to {path}"

        self._in_background("Exporting…", work)

    def import_file(self, path: Path) -> None:
        def work() -> str:
            chats = exchange.read_export(path)
            return exchange.import_summary(
                exchange.import_chats(self._state.history, chats, lambda _: None), len(chats)
            )

        self._in_background("Importing…", work)

    def _in_background(self, label: str, work: Callable[[], str]) -> None:
        async def run() -> None:
            result = ""
            self.said.emit(label, False)
            try:
                result = await in_thread(lambda _: work())
            finally:
                self.said.emit(result, False)
                self._state.listing_changed.emit()

        self._controller.spawn(run())

    def _change(self, chat_id: str, **fields: str | bool) -> None:
        state = self._state
        with self._controller.reporting():
            state.history.change(chat_id, **fields)
            for conversation in state.conversation, state.writing_in:
                if conversation and conversation.chat.id == chat_id:
                    for name, value in fields.items():
                        setattr(conversation.chat, name, value)
        state.changed.emit()
        state.listing_changed.emit()
