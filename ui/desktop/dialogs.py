"""Common dialogs. Each function returns at once, and passes the user's answer to a callback.

None of them uses Qt's blocking exec(), which would run a second event loop inside asyncio's.
"""

import html
from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QFileDialog, QLineEdit, QMessageBox, QPlainTextEdit, QTextBrowser, QWidget

from ui.desktop.fitting import DialogFitter
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, caption_for, column, row, typed_text


def show(dialog: QDialog) -> None:
    """Open a modal dialog without waiting for it, and delete it once it is closed.

    A dialog of our own is laid out as a column that ends with its buttons, so that it can be fitted to the screen.
    """
    if not isinstance(dialog, QMessageBox | QFileDialog):
        DialogFitter(dialog)
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()


def confirm(parent: QWidget, title: str, question: str, action: str, on_yes: Callable[[], object]) -> None:
    """Ask a question with two buttons: Cancel, and one labelled `action`, which calls `on_yes`."""
    box = QMessageBox(QMessageBox.Icon.NoIcon, title, question, parent=parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.addButton(QMessageBox.StandardButton.Cancel)
    box.addButton(action, QMessageBox.ButtonRole.AcceptRole).clicked.connect(lambda: on_yes())
    show(box)


def ask_text(parent: QWidget, title: str, name: str, text: str, on_given: Callable[[str], object]) -> None:
    """Ask for one line of text, in a field that is labelled `name` and starts out holding `text`."""
    dialog, field = QDialog(parent), QLineEdit(text)
    dialog.setWindowTitle(title)
    field.setAccessibleName(name)
    field.setMinimumWidth(360)
    field.selectAll()
    save = Button("Save", dialog.accept, role="primary")
    dialog.setLayout(
        column(caption_for(field, "caption"), field, 4, row(None, Button("Cancel", dialog.reject), save), margins=18)
    )
    save.setDefault(True)
    dialog.accepted.connect(lambda: on_given(field.text()))
    show(dialog)


def ask_long_text(parent: QWidget, title: str, hint: str, text: str, on_given: Callable[[str], object]) -> None:
    """Ask for a text of many lines, in a box that starts out holding `text` and has `hint` below it."""
    dialog, box = QDialog(parent), QPlainTextEdit(text, tabChangesFocus=True)
    dialog.setWindowTitle(title)
    box.setAccessibleName(title)
    buttons = row(None, Button("Cancel", dialog.reject), Button("Save", dialog.accept, role="primary"))
    dialog.setLayout(column(box, Label(hint, "small", wrap=True), buttons, margins=18))
    dialog.resize(theme().widened(680), 420)
    dialog.accepted.connect(lambda: on_given(typed_text(box)))
    show(dialog)


def show_text(parent: QWidget, title: str, text: str) -> None:
    """Show read-only text in the code font."""
    box = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
    box.setFont(theme().code_font)
    box.setPlainText(text)
    show_sheet(parent, title, box, 520)


def show_facts(parent: QWidget, title: str, facts: Mapping[str, str]) -> None:
    """Show a table of names and values.

    The table is a text document and not a grid of labels, so that the keyboard can move through it and copy from it.
    """
    box, cell = QTextBrowser(), '<td style="padding: 3px 18px 3px 0; white-space: {}; font-weight: {}">{}</td>'.format
    rows = (
        cell("pre", 600, html.escape(name)) + cell("pre-wrap", 400, html.escape(value)) for name, value in facts.items()
    )
    box.setHtml(f"<table>{''.join(f'<tr>{each}</tr>' for each in rows)}</table>")
    box.setTextInteractionFlags(box.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard)
    show_sheet(parent, title, box, len(facts) * (parent.fontMetrics().height() + 9) + 110)


def choose_files(parent: QWidget, title: str, on_chosen: Callable[[list[Path]], object]) -> None:
    dialog = QFileDialog(parent, title, fileMode=QFileDialog.FileMode.ExistingFiles)
    dialog.filesSelected.connect(lambda paths: on_chosen([*map(Path, paths)]))
    show(dialog)


def choose_file(parent: QWidget, title: str, on_chosen: Callable[[Path], object]) -> None:
    _choose(QFileDialog(parent, title, fileMode=QFileDialog.FileMode.ExistingFile), on_chosen)


def choose_folder(parent: QWidget, title: str, on_chosen: Callable[[Path], object]) -> None:
    _choose(QFileDialog(parent, title, fileMode=QFileDialog.FileMode.Directory), on_chosen)


def choose_target(parent: QWidget, title: str, name: str, on_chosen: Callable[[Path], object]) -> None:
    """Ask where to save a file, and suggest `name` for it."""
    dialog = QFileDialog(parent, title, acceptMode=QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(name)
    _choose(dialog, on_chosen)


def _choose(dialog: QFileDialog, on_chosen: Callable[[Path], object]) -> None:
    dialog.fileSelected.connect(lambda path: on_chosen(Path(path)))
    show(dialog)


def show_sheet(parent: QWidget, title: str, content: QWidget, height: int, *buttons: Button) -> None:
    """Show a widget in a dialog, with these buttons and Close."""
    dialog = QDialog(parent)
    dialog.setWindowTitle(title)
    content.setAccessibleName(title)
    dialog.setLayout(column(content, row(*buttons, None, Button("Close", dialog.accept)), spacing=12, margins=18))
    dialog.resize(theme().widened(640), height)
    show(dialog)
