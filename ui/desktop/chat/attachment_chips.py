"""The widgets that stand for attached files, both in a message that is being typed and in one that was sent."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QScrollArea

from engine.prompt import Attachment
from ui.desktop import dialogs
from ui.desktop.chat.pictures import load_picture, show_picture
from ui.desktop.widgets import Button, IconButton, Label, clear, frame, row

_NAME_PIXELS = 200


class AttachmentButton(Button):
    """A button with an attached file's name. A click shows what the model gets from that file."""

    def __init__(self, file: Attachment, role: str = "") -> None:
        super().__init__("", self._on_clicked, role=role)
        self._file, name = file, self.fontMetrics().elidedText(file.name, Qt.TextElideMode.ElideMiddle, _NAME_PIXELS)
        if file.image is None:
            self.present(f"{name} ({file.encoding})" if file.encoding else name, "file-document-outline")
            self.describe(f"Show the text of {file.name}" + (f". {file.notice}" if file.notice else ""))
        else:
            self.present(name, "")
            self.describe(f"Show the image {file.name}")
            load_picture(self, file, self.setIcon)

    def _on_clicked(self) -> None:
        if self._file.image is None:
            dialogs.show_text(self.window(), self._file.name, self._file.text)
        else:
            show_picture(self.window(), self._file)


class ChipRow(QScrollArea):
    """A row of chips above the message box, which is hidden while it has none."""

    def __init__(self) -> None:
        super().__init__()
        self._row = row(spacing=6)
        self.setObjectName("chips")
        self.setWidget(frame(row(self._row, None)))
        self.setWidgetResizable(True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.hide()

    def empty(self) -> None:
        clear(self._row)
        self.hide()

    def add(self, button: Button, detail: Label, removal: str, on_remove: Callable[[], object]) -> None:
        """Add a chip. `removal` names the button that removes it."""
        self._row.addWidget(
            frame(row(button, detail, IconButton(removal, "close", on_remove), spacing=2, margins=2), "chip")
        )
        self.setFixedHeight(self.fontMetrics().height() + 14 + self.horizontalScrollBar().sizeHint().height())
        self.show()


class AttachmentChips(ChipRow):
    """The attached files, each with its size in tokens."""

    def __init__(self, on_remove: Callable[[Attachment], None]) -> None:
        super().__init__()
        self._on_remove = on_remove
        self.costs: dict[Attachment, Label] = {}

    def show_files(self, files: Sequence[Attachment]) -> None:
        self.empty()
        self.costs = {file: Label(role="small") for file in files}
        for file, cost in self.costs.items():
            self.add(AttachmentButton(file, "flat"), cost, f"Remove {file.name}", partial(self._on_remove, file))

    def show_costs(self, tokens: Mapping[Attachment, int]) -> None:
        """Show how many tokens each file takes. A file that has not been counted yet shows no number."""
        for file, label in self.costs.items():
            label.setText(f"{tokens[file]:,} tokens" if file in tokens else "")
