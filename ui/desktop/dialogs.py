"""Dialogs that answer through a callback. exec() would run a second event loop inside asyncio's."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QFileDialog, QMessageBox, QWidget


def show(dialog: QDialog) -> None:
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()


def confirm(parent: QWidget, title: str, question: str, action: str, on_yes: Callable[[], object]) -> None:
    box = QMessageBox(QMessageBox.Icon.NoIcon, title, question, parent=parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.addButton(QMessageBox.StandardButton.Cancel)
    box.addButton(action, QMessageBox.ButtonRole.AcceptRole).clicked.connect(lambda: on_yes())
    show(box)


def choose_file(parent: QWidget, title: str, on_chosen: Callable[[Path], object]) -> None:
    _choose(QFileDialog(parent, title, fileMode=QFileDialog.FileMode.ExistingFile), on_chosen)


def choose_folder(parent: QWidget, title: str, on_chosen: Callable[[Path], object]) -> None:
    _choose(QFileDialog(parent, title, fileMode=QFileDialog.FileMode.Directory), on_chosen)


def choose_target(parent: QWidget, title: str, name: str, on_chosen: Callable[[Path], object]) -> None:
    dialog = QFileDialog(parent, title, acceptMode=QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(name)
    _choose(dialog, on_chosen)


def _choose(dialog: QFileDialog, on_chosen: Callable[[Path], object]) -> None:
    dialog.fileSelected.connect(lambda path: on_chosen(Path(path)))
    show(dialog)
