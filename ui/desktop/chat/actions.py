"""What can be done with a chat as a whole: rename, pin, delete with undo, export and import.

The progress of the history's own long work, such as a rescue, is shown in the same place as theirs.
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
from engine.chats import Chat, ChatEntry, Draft, clean_title
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import add_action

_BACKUP_INTERVAL_MS = 15 * 60 * 1000
_UNDOS_IN_MENU = 10
_PROGRESS_STEP_PERCENT = 5  # a screen reader reads out each step


class ChatActions(QObject):
    said = Signal(str, bool)  # what was done, and whether `undo` takes it back

    def __init__(self, state: ChatState, parent: QWidget) -> None:
        super().__init__(parent)
        self._state, self._controller, self._parent = state, state.controller, parent
        self._deleted: list[tuple[Chat, Draft]] = []  # kept only in memory, so they are gone with the window
        self._shown_progress = ""
        loop = asyncio.get_running_loop()
        state.history.on_progress = lambda progress: post(loop, partial(self._show_progress, progress))
        backing_up = QTimer(self, interval=_BACKUP_INTERVAL_MS)  # a window may stay open until the computer is off
        backing_up.timeout.connect(lambda: self._controller.spawn(off_loop(state.history.back_up)))
        backing_up.start()
        self._controller.closing.connect(backing_up.stop)

    def fill_menu(self, chat: ChatEntry | Chat | None, menu: QMenu) -> None:
        """Add the actions for one chat, if there is one, and those for all chats."""
        if chat:
            add_action(menu, "Rename…", partial(self.ask_to_rename, chat))
            add_action(menu, "Unpin" if chat.pinned else "Pin", partial(self._change, chat.id, pinned=not chat.pinned))
            add_action(menu, "Export as Markdown…", partial(self.ask_to_export, chat, "markdown"))
            add_action(menu, "Export as JSON…", partial(self.ask_to_export, chat, "json"))
            add_action(menu, "Delete", partial(self.delete, chat.id))
            menu.addSeparator()
        for deleted, _ in reversed(self._deleted[-_UNDOS_IN_MENU:]):
            add_action(menu, f"Undo deleting “{deleted.title}”", partial(self.undo, deleted.id))
        add_action(menu, "Export all as Markdown…", partial(self.ask_to_export, None, "markdown"))
        add_action(menu, "Export all as JSON…", partial(self.ask_to_export, None, "json"))
        of_file, of_folder = (
            "Import chats from DML Chat, ChatGPT or LM Studio",
            "Choose LM Studio's conversations folder",
        )
        add_action(menu, "Import…", lambda: dialogs.choose_file(self._parent, of_file, self.import_file))
        add_action(menu, "Import a folder…", lambda: dialogs.choose_folder(self._parent, of_folder, self.import_file))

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
            earlier = len(self._deleted) - 1
            others = f", and {earlier} other{'s' * (earlier > 1)} before it" if earlier else ""
            self.said.emit(f"Deleted “{chat.title}”{others}", True)
            if warnings:
                self._controller.problem.emit("\n".join(warnings))

        state.in_order(work)

    def undo(self, chat_id: str | None = None) -> None:
        """Bring back a deleted chat, by default the one that was deleted last."""
        state = self._state

        async def work() -> None:
            if not (matching := [each for each in self._deleted if not chat_id or each[0].id == chat_id]):
                return
            chat, draft = matching[-1]
            await off_loop(state.history.merge, [chat])
            self._deleted = [each for each in self._deleted if each is not matching[-1]]
            state.notes.set_draft(chat.id, draft)
            await state.open_now(chat.id)
            state.listing_changed.emit()
            next_undo = f". Undo brings back “{self._deleted[-1][0].title}” too" if self._deleted else ""
            self.said.emit(f"Restored “{chat.title}”{next_undo}", bool(self._deleted))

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
