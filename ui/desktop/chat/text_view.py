"""The base widget for the text of messages and replies."""

import math
from typing import Any

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QColor, QFocusEvent, QTextCharFormat, QTextCursor, QTextOption
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QTextEdit

from engine.chats import find_hits
from ui.desktop.theme import theme

_MOST_HIGHLIGHTS = 50


class TextView(QTextBrowser):
    """Selectable, read-only text. It is as tall as its content, so that only the transcript scrolls vertically."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setOpenLinks(False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setMinimumWidth(1)
        self.document().setDocumentMargin(1)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.horizontalScrollBar().rangeChanged.connect(self._fit)

    def highlight(self, query: str) -> int | None:
        """Mark the matches of a search. Return the y position of the first, or None if there is no match."""
        text, look, selections = self.toPlainText(), QTextCharFormat(), []
        look.setBackground(QColor(theme().colours.hit))
        look.setFontUnderline(True)
        for span in find_hits(query, text, _MOST_HIGHLIGHTS):
            start, end = (len(text[:at].encode("utf-16-le", "replace")) // 2 for at in span)  # in UTF-16 units
            cursor, selection = QTextCursor(self.document()), QTextEdit.ExtraSelection()
            cursor.setPosition(start)
            cursor.setPosition(end, QTextCursor.MoveMode.KeepAnchor)
            selection.cursor, selection.format = cursor, look
            selections.append(selection)
        self.setExtraSelections(selections)
        return self.cursorRect(selections[0].cursor).top() if selections else None

    def loadResource(self, type: int, name: QUrl | str) -> Any:
        """Load nothing, so that no text can make Qt read a file or an address."""
        return None

    def focusInEvent(self, event: QFocusEvent) -> None:
        if event.reason() in (Qt.FocusReason.TabFocusReason, Qt.FocusReason.BacktabFocusReason):
            self._show_caret(True)  # the caret shows where the focus is, and lets the keyboard select
        super().focusInEvent(event)

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if event.reason() == Qt.FocusReason.MouseFocusReason:  # one selection at a time, as on a web page
            self.setTextCursor(QTextCursor(self.document()))
            self._show_caret(False)

    def _show_caret(self, shown: bool) -> None:
        flags, caret = self.textInteractionFlags(), Qt.TextInteractionFlag.TextSelectableByKeyboard
        self.setTextInteractionFlags(flags | caret if shown else flags & ~caret)

    def _fit(self) -> None:
        bar = self.horizontalScrollBar()
        self.setFixedHeight(
            math.ceil(self.document().size().height()) + (bar.sizeHint().height() if bar.maximum() else 0)
        )
