"""What can be done with a chat as a whole: rename, pin, move to a folder or to the trash, export and import.

These actions report their progress through `said`, and so does the history's own long work, such as a rescue.
"""

from __future__ import annotations  # so that the export code is imported only when it is used

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QStandardPaths, QTimer, Signal
from PySide6.QtWidgets import QMenu, QWidget

from engine import chats
from engine.base import Progress, Reporter, UserError, in_thread, off_loop, post
from engine.chats import Chat, ChatEntry, clean_title
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.chat.trash_dialog import TrashDialog
from ui.desktop.widgets import add_action

_UPKEEP_INTERVAL_MS = 15 * 60 * 1000
_FIRST_UPKEEP_MS = 5000
_PROGRESS_STEP_PERCENT = 5  # a screen reader reads out each step


class ChatActions(QObject):
    said = Signal(str, bool)  # what was done, and whether `undo` takes it back
    moved = Signal(str)  # the folder that chats were just put into

    def __init__(self, state: ChatState, parent: QWidget) -> None:
        super().__init__(parent)
        self._state, self._controller, self._parent = state, state.controller, parent
        self.folders: dict[str, int] = {}  # how many chats each has, as the list of chats last read it
        self._deleted: list[ChatEntry] = []  # those that Undo brings back from the trash, the latest last
        self._shown_progress = ""
        loop = asyncio.get_running_loop()
        state.history.on_progress = lambda progress: post(loop, partial(self._show_progress, progress))
        self._upkeep = QTimer(self, singleShot=True)  # a window may stay open until the computer is off
        self._upkeep.timeout.connect(lambda: self._controller.spawn(self._keep_up()))
        self._upkeep.start(_FIRST_UPKEEP_MS)
        self._controller.closing.connect(self._upkeep.stop)

    def fill_menu(self, chat: ChatEntry | Chat | None, menu: QMenu) -> None:
        """Add the actions for one chat, if there is one, and those for all chats."""
        state = self._state
        if chat:
            if is_temporary := state.conversation.is_temporary and chat.id == state.conversation.chat.id:
                add_action(menu, "Save this chat after all", self._keep_temporary, enabled=not state.is_writing_here)
            else:
                add_action(menu, "Rename…", partial(self.ask_to_rename, chat))
                add_action(
                    menu, "Unpin" if chat.pinned else "Pin", partial(self.change, chat.id, pinned=not chat.pinned)
                )
                self._fill_with_folders(chat, menu.addMenu("Move to a folder"))
            add_action(menu, "Export as Markdown…", partial(self.ask_to_export, chat, "markdown"))
            add_action(menu, "Export as JSON…", partial(self.ask_to_export, chat, "json"))
            add_action(menu, "Delete", partial(state.open, None) if is_temporary else partial(self.delete, chat.id))
            menu.addSeparator()
        add_action(menu, "New temporary chat", state.open_temporary)
        add_action(menu, "Trash…", self.show_trash)
        add_action(menu, "Export all as Markdown…", partial(self.ask_to_export, None, "markdown"))
        add_action(menu, "Export all as JSON…", partial(self.ask_to_export, None, "json"))
        of_file = "Import chats from DML Chat, ChatGPT or LM Studio"
        of_folder = "Choose LM Studio's conversations folder"
        add_action(menu, "Import…", lambda: dialogs.choose_file(self._parent, of_file, self.import_file))
        add_action(menu, "Import a folder…", lambda: dialogs.choose_folder(self._parent, of_folder, self.import_file))

    def ask_to_rename(self, chat: ChatEntry | Chat) -> None:
        def rename(title: str) -> None:
            self.change(chat.id, title=clean_title(title) or chat.title)

        dialogs.ask_text(self._parent, "Rename chat", "Title", chat.title, rename)

    def fill_folder_menu(self, name: str, menu: QMenu) -> None:
        def rename(new_name: str) -> None:
            self._rename_folder(name, clean_title(new_name) or name)

        add_action(menu, "Rename…", lambda: dialogs.ask_text(self._parent, "Rename folder", "Name", name, rename))
        add_action(menu, "Remove the folder, and keep its chats", partial(self._rename_folder, name, ""))

    def show_trash(self) -> None:
        dialogs.show(TrashDialog(self._state, self._parent.window()))

    def delete(self, chat_id: str) -> None:
        """Move a chat to the trash."""
        state = self._state

        async def work() -> None:
            if state.writing_in and state.writing_in.chat.id == chat_id:
                await state.finish_turn()
            self._deleted.append(entry := await off_loop(state.history.set_trashed, chat_id, True))
            if state.conversation.chat.id == chat_id:
                await state.open_now(None)
            state.listing_changed.emit()
            self.said.emit(f"“{entry.title}” is in the trash, for {chats.TRASH_DAYS} days", True)

        state.in_order(work)

    def undo(self) -> None:
        """Bring back the chat that was moved to the trash last."""
        state = self._state

        async def work() -> None:
            if self._deleted:
                entry = await off_loop(state.history.set_trashed, self._deleted.pop().id, False)
                await state.open_now(entry.id)
                state.listing_changed.emit()
                next_undo = f". Undo brings back “{self._deleted[-1].title}” too" if self._deleted else ""
                self.said.emit(f"Restored “{entry.title}”{next_undo}", bool(self._deleted))

        state.in_order(work)

    def ask_to_export(self, chat: ChatEntry | Chat | None, kind: chats.ExportFormat) -> None:
        """Ask where to save a chat, or all chats if `chat` is None."""
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.DocumentsLocation)
        name = chats.export_file_name(chat.title if chat else "all", kind)
        start = Path(folder, name) if Path(folder).is_dir() else Path.home() / name
        dialogs.choose_target(self._parent, "Export", str(start), partial(self.export, chat.id if chat else None, kind))

    def export(self, chat_id: str | None, kind: chats.ExportFormat, path: Path) -> None:
        history, opened = self._state.history, self._state.conversation.chat

        def work(report: Reporter) -> str:
            if chat_id is None:
                chats.write_export(chats.load_all(history, report), path, kind)
            else:  # on a full disk, the open chat may have more than the history does
                chats.write_export([opened if chat_id == opened.id else history.load(chat_id)], path, kind)
            return f"Exported to {path}"

        self._in_background("Exporting…", work)

    def import_file(self, path: Path) -> None:
        history = self._state.history
        self._in_background("Importing…", lambda report: chats.import_chats(history, path, report).summary())

    def _in_background(self, label: str, work: Callable[[Reporter], str]) -> None:
        """Show `label` and the progress while `work` runs on a thread, and then the sentence that it returns."""

        async def run() -> None:
            result = ""
            self.said.emit(label, False)
            try:
                result = await in_thread(work, self._show_progress)
            finally:
                self._shown_progress = ""
                self.said.emit(result, False)
                self._state.listing_changed.emit()

        self._controller.spawn(run())

    def _show_progress(self, progress: Progress | None) -> None:
        text = f"{progress.label}…" if progress else ""
        if progress and progress.total:
            percent = 100 * progress.done // progress.total
            text += f" {percent - percent % _PROGRESS_STEP_PERCENT}%"
        if text != self._shown_progress:
            self._shown_progress = text
            self.said.emit(text, False)

    def change(self, chat_id: str, **fields: str | bool) -> None:
        """Change a chat's title, pin or folder, whether or not it is open."""
        state = self._state

        async def work() -> None:
            if conversation := state.in_memory(chat_id):
                await conversation.change(**fields)
            else:
                await off_loop(state.history.change, chat_id, **fields)
            state.changed.emit()
            state.listing_changed.emit()

        state.in_order(work)

    def _fill_with_folders(self, chat: ChatEntry | Chat, menu: QMenu) -> None:
        def move(name: str) -> None:
            self.change(chat.id, folder=clean_title(name))
            self.moved.emit(clean_title(name))

        for name in self.folders:
            add_action(menu, name, partial(move, name), enabled=name != chat.folder)
        add_action(menu, "New folder…", lambda: dialogs.ask_text(self._parent, "New folder", "Name", "", move))
        add_action(menu, "No folder", partial(move, ""), enabled=bool(chat.folder))

    def _rename_folder(self, name: str, new_name: str) -> None:
        state = self._state

        async def work() -> None:
            await off_loop(state.history.rename_folder, name, new_name)
            for each in filter(None, (state.conversation, state.writing_in)):
                each.chat.folder = new_name if each.chat.folder == name else each.chat.folder
            self.moved.emit(new_name)
            state.listing_changed.emit()

        state.in_order(work)

    def _keep_temporary(self) -> None:
        state = self._state

        async def work() -> None:
            await state.conversation.keep_in(state.history)
            state.notes.set_open_chat(state.conversation)
            state.changed.emit()
            state.listing_changed.emit()

        state.in_order(work)

    async def _keep_up(self) -> None:
        """Erase what has been in the trash for long enough, and after the first time back the history up too."""
        history, is_first = self._state.history, self._upkeep.interval() == _FIRST_UPKEEP_MS
        self._upkeep.start(_UPKEEP_INTERVAL_MS)
        with contextlib.suppress(UserError, OSError):  # the user's next action says what is wrong
            if warnings := await off_loop(history.delete_expired):
                self._controller.problem.emit("\n".join(warnings))
        if not is_first:
            await off_loop(history.back_up)
