"""The conversation on screen. It follows a growing reply only while the reader is at the bottom."""

import math

from PySide6.QtCore import QSize
from PySide6.QtWidgets import QSizePolicy, QWidget

from engine.case import Outcome
from engine.diagnostics import wording
from ui.desktop.chat.text_views import MarkdownView, TextView
from ui.desktop.widgets import CopyButton, Label, Page, clear, column, frame, row

_AT_BOTTOM_PIXELS = 12
_BUBBLE_WIDTH = 600


class _PromptText(TextView):
    def __init__(self, text: str) -> None:
        super().__init__("Your message")
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self.setPlainText(text)
        unwrapped = self.document().clone()
        unwrapped.setTextWidth(_BUBBLE_WIDTH)
        self._width = math.ceil(unwrapped.idealWidth()) + 4

    def sizeHint(self) -> QSize:
        return QSize(self._width, self.height())


class TurnView(QWidget):
    def __init__(self, prompt: str) -> None:
        super().__init__()
        self.reply, self.footer = MarkdownView(), Label(role="small", wrap=True)
        bubble = frame(column(_PromptText(prompt), margins=(13, 9, 11, 9)), "bubble")
        self._layout = column(row(48, None, bubble), 8, self.reply, spacing=6)
        self.setLayout(self._layout)

    def finish(self, outcome: Outcome) -> None:
        self.reply.flush()
        if outcome.text or outcome.status == "ok":
            self.footer.setText(" · ".join(wording.summary(outcome)))
            copy = CopyButton(lambda: self.reply.text)
            copy.setAccessibleName("Copy reply")
            copy.setEnabled(bool(outcome.text))
            self._layout.addLayout(row(self.footer, copy))
        for notice in outcome.notices:
            self._layout.addWidget(Label(f"Note: {notice}", "small", wrap=True))


class Transcript(Page):
    def __init__(self) -> None:
        self._items = column(spacing=16)
        super().__init__(column(self._items, None, margins=(24, 20, 24, 12)))
        self.setAccessibleName("Conversation")
        self._following = True
        self.verticalScrollBar().valueChanged.connect(self._on_scrolled)
        self.verticalScrollBar().rangeChanged.connect(self._on_resized)

    @property
    def is_empty(self) -> bool:
        return self._items.count() == 0

    def add(self, widget: QWidget) -> None:
        self._items.addWidget(widget)

    def remove(self, widget: QWidget) -> None:
        self._items.removeWidget(widget)
        widget.hide()
        widget.deleteLater()

    def clear(self) -> None:
        clear(self._items)

    def follow(self) -> None:
        self._following = True
        self._on_resized()

    def _on_scrolled(self, value: int) -> None:
        self._following = value >= self.verticalScrollBar().maximum() - _AT_BOTTOM_PIXELS

    def _on_resized(self) -> None:
        if self._following:
            self.verticalScrollBar().setValue(self.verticalScrollBar().maximum())
