"""The sources under a reply: a button for each file and page, which shows the passages that the model was given."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices, QResizeEvent
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from engine.base import UserError, off_loop
from engine.chats import Source
from ui.desktop import dialogs
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, column, row

_NAME_PIXELS, _SPACING = 170, 4
# The system would run a file of another kind, such as a script, so for those the folder is opened.
_ONLY_SHOWN = {".pdf", ".docx", ".xlsx", ".pptx", ".ods", ".txt", ".md", ".csv"}


class SourcesView(QWidget):
    def __init__(self, controller: Controller, sources: Sequence[Source]) -> None:
        super().__init__()
        self._controller, self.buttons = controller, list[Button]()
        places: dict[tuple[str, int | None], list[Source]] = {}
        for source in sources:
            places.setdefault((source.path, source.page), []).append(source)
        for first, *others in places.values():
            room = theme().widened(_NAME_PIXELS)
            name = self.fontMetrics().elidedText(first.file_name, Qt.TextElideMode.ElideMiddle, room)
            text = first.label.replace(first.file_name, name, 1)
            button = Button(text, partial(self._show, [first, *others]), "file-document-outline", "flat")
            button.setObjectName("source")
            button.describe(f"Source: {first.label}")
            button.setMinimumWidth(1)
            self.buttons.append(button)
        self._rows = [row(button, None, spacing=_SPACING) for button in self.buttons]  # an empty one takes no room
        self.setLayout(column(Label("Sources", "caption"), *self._rows, spacing=_SPACING))

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Put as many buttons into each row as fit."""
        rows, line, left, place = iter(self._rows), None, 0, 0
        for button in self.buttons:
            if line is None or button.sizeHint().width() > left:
                line, left, place = next(rows), self.width(), 0
            if line.indexOf(button) != place:
                for other in self._rows:
                    other.removeWidget(button)
                line.insertWidget(place, button)
            left, place = left - button.sizeHint().width() - _SPACING, place + 1

    def _show(self, passages: list[Source]) -> None:
        box, path = QPlainTextEdit(readOnly=True, tabChangesFocus=True), Path(passages[0].path)
        box.setPlainText("\n\n…\n\n".join(each.text for each in passages))
        text, target = (
            ("Open the file", path) if path.suffix.lower() in _ONLY_SHOWN else ("Open its folder", path.parent)
        )
        opener = Button(text, lambda: self._controller.spawn(_open(target)), "open-in-new")
        opener.setEnabled(path.is_absolute())  # an imported chat has only the names of its files
        dialogs.show_sheet(self.window(), passages[0].label, box, 380, opener)


async def _open(path: Path) -> None:
    if not await off_loop(path.exists):
        raise UserError(f"{path} has been moved or deleted. The chat keeps only the passage.")
    if not QDesktopServices.openUrl(QUrl.fromLocalFile(path)):
        raise UserError(f"No program on this computer opens {path}.")
