"""The dialog that lists the chats in the trash, to bring them back or to erase them."""

import asyncio
from collections.abc import Callable

from PySide6.QtWidgets import QDialog, QListWidget, QWidget

from engine.base import off_loop
from engine.chats import TRASH_DAYS, ChatEntry, Draft, local_time
from ui.desktop import dialogs
from ui.desktop.chat.open_chat import OpenChat
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, column, row


class TrashDialog(QDialog):
    def __init__(self, state: OpenChat, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Trash")
        self._state, self.entries = state, list[ChatEntry]()
        self._reading: asyncio.Task[None] | None = None
        self.list, self._about = QListWidget(), Label(role="muted", wrap=True)
        self.list.setAccessibleName("Chats in the trash")
        self.list.setSelectionMode(QListWidget.SelectionMode.ExtendedSelection)
        self.restore = Button("Restore", self._on_restore_clicked, role="primary")
        self.erase = Button("Erase", lambda: self._ask_to_erase(self._chosen()))
        self.empty = Button("Empty the trash", lambda: self._ask_to_erase(self.entries))
        buttons = row(self.restore, self.erase, self.empty, None, Button("Close", self.accept))
        self.setLayout(column(self._about, self.list, buttons, spacing=12, margins=18))
        self.resize(theme().widened(560), 400)
        self.list.itemSelectionChanged.connect(self._refresh)
        self.list.itemActivated.connect(self._on_restore_clicked)
        state.listing_changed.connect(self._read)
        self.finished.connect(self._on_finished)
        self._read()
        self._refresh()

    def _read(self) -> None:
        async def read() -> None:
            self.entries = await off_loop(self._state.history.trashed)
            self.list.clear()
            self.list.addItems([f"{each.title} · deleted {local_time(each.trashed or 0)}" for each in self.entries])
            self.list.setCurrentRow(0)
            self._refresh()

        self._reading = self._state.controller.spawn_instead(self._reading, read())

    def _refresh(self) -> None:
        kept = f"A deleted chat stays here for {TRASH_DAYS} days, and is then erased."
        self._about.setText(kept if self.entries else f"The trash is empty. {kept}")
        for button in self.restore, self.erase:
            button.setEnabled(bool(self.list.selectedItems()))
        self.empty.setEnabled(bool(self.entries))

    def _chosen(self) -> list[ChatEntry]:
        return [self.entries[index.row()] for index in self.list.selectedIndexes()]

    def _on_restore_clicked(self) -> None:
        def restore() -> list[str]:
            for each in chosen:
                history.set_trashed(each.id, False)
            return []

        history, chosen = self._state.history, self._chosen()
        self._change(restore)

    def _ask_to_erase(self, chosen: list[ChatEntry]) -> None:
        def erase() -> None:
            for each in chosen:
                state.notes.set_draft(each.id, Draft())  # so that no save that is still due brings its draft back
            self._change(lambda: state.history.delete(*(each.id for each in chosen)))

        state, what = self._state, f"“{chosen[0].title}”" if len(chosen) == 1 else f"these {len(chosen):,} chats"
        dialogs.confirm(self, "Erase for good", f"Erase {what} from the disk? This cannot be undone.", "Erase", erase)

    def _change(self, work: Callable[[], list[str]]) -> None:
        """`work` runs on a thread, and returns warnings."""
        state = self._state

        async def change() -> None:
            try:
                if warnings := await off_loop(work):
                    state.controller.problem.emit("\n".join(warnings))
            finally:
                state.listing_changed.emit()

        self._about.setText("Working…")  # erasing takes seconds in a very large history
        state.in_order(change)

    def _on_finished(self) -> None:
        self._state.listing_changed.disconnect(self._read)
        if self._reading:
            self._reading.cancel()
