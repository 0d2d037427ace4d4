"""The About dialog: the app's version, its data folder, and the licences of the software that it runs on."""

from __future__ import annotations

from PySide6.QtWidgets import QDialog, QListWidget, QPlainTextEdit, QWidget

import engine
from engine import base
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, column, row


class AboutDialog(QDialog):
    def __init__(self, controller: Controller, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("About DML Chat")
        self.resize(theme().widened(820), 540)
        self.names, self.text = QListWidget(), QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.names.setAccessibleName("Software that DML Chat uses")
        self.text.setAccessibleName("Its licence")
        self._licences: list[base.Licence] = []
        lists = row(self.names, self.text)
        lists.setStretch(0, 1)
        lists.setStretch(1, 2)
        about = Label(
            f"Your chats and models are in {controller.service.home}. DML Chat is built on this software:",
            "muted",
            wrap=True,
        )
        layout = column(
            Label(f"DML Chat {engine.__version__}", "heading"),
            about,
            lists,
            row(None, Button("Close", self.accept)),
            spacing=10,
            margins=20,
        )
        layout.setStretch(2, 1)
        self.setLayout(layout)
        self.names.currentRowChanged.connect(lambda index: self.text.setPlainText(self._licences[index].text()))
        reading = controller.spawn(self._read())
        self.finished.connect(lambda: reading.cancel())

    async def _read(self) -> None:
        self._licences = await base.off_loop(lambda: base.find_licences())
        self.names.addItems([licence.software for licence in self._licences])
        self.names.setCurrentRow(0)
