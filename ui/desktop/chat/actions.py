"""What can be done with a chat as a whole: rename, pin, delete with undo, export and import."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QStandardPaths, Signal
from PySide6.QtWidgets import QMenu, QWidget

from engine.base.background import in_thread
from engine.chats import exchange
from engine.chats.records import Chat, Draft, Entry, clean_title
from ui.desktop import dialogs
from ui.desktop.chat.state import Session
from ui.desktop.widgets import add_action


class Keeping(QObject):
    said = Signal(str, bool)  # what was done, and whether `undo` takes it back

    def __init__(self, session: Session, parent: QWidget) -> None:
        super().__init__(parent)
        self._session, self._controller, self._parent = session, session.controller, parent
        self._deleted: list[tuple[Chat, Draft | None]] = []  # only here, so they are gone with the window

    def fill_menu(self, chat: Entry | Chat | None, menu: QMenu) -> None:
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

    def ask_to_rename(self, chat: Entry | Chat) -> None:
        def rename(title: str) -> None:
            self._change(chat.id, title=clean_title(title) or chat.title)

        dialogs.ask_text(self._parent, "Rename chat", "Title", chat.title, rename)

    def delete(self, chat_id: str) -> None:
        async def work() -> None:
            session, history = self._session, self._session.history
            if session.writing_in and session.writing_in.chat.id == chat_id:
                await session.finish_turn()
            if session.conversation.chat.id == chat_id:
                session.open(None)
            chat, draft = history.load(chat_id), history.note("draft", chat_id, Draft)
            history.delete(chat_id)
            self._deleted.append((chat, draft))
            session.listing_changed.emit()
            self.said.emit(f"Deleted “{chat.title}”", True)

        self._controller.spawn(work())

    def undo(self) -> None:
        if not self._deleted:
            return
        with self._controller.reporting():
            session, (chat, draft) = self._session, self._deleted[-1]
            session.history.merge([chat])
            session.history.set_note("draft", chat.id, draft)
            self._deleted.pop()
            session.open(chat.id)
            session.listing_changed.emit()
            self.said.emit(f"Restored “{chat.title}”", False)

    def ask_to_export(self, chat: Entry | Chat | None, kind: exchange.Format) -> None:
        """Without a `chat`, all of them."""
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        name = exchange.file_name(chat.title if chat else "all", kind)
        start = Path(folder, name) if Path(folder).is_dir() else Path.home() / name
        dialogs.choose_target(self._parent, "Export", str(start), partial(self.export, chat.id if chat else None, kind))

    def export(self, chat_id: str | None, kind: exchange.Format, path: Path) -> None:
        history, opened = self._session.history, self._session.conversation.chat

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
                exchange.import_chats(self._session.history, chats, lambda _: None), len(chats)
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
                self._session.listing_changed.emit()

        self._controller.spawn(run())

    def _change(self, chat_id: str, **fields: str | bool) -> None:
        session = self._session
        with self._controller.reporting():
            session.history.change(chat_id, **fields)
            for conversation in session.conversation, session.writing_in:
                if conversation and conversation.chat.id == chat_id:
                    for name, value in fields.items():
                        setattr(conversation.chat, name, value)
        session.changed.emit()
        session.listing_changed.emit()
