"""The base widget for the text of messages and replies."""

import math
from collections.abc import Iterable
from typing import Any, cast

from PySide6.QtCore import QMimeData, Qt, QUrl
from PySide6.QtGui import QColor, QFocusEvent, QTextBlock, QTextCharFormat, QTextCursor, QTextOption
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QTextEdit, QWidget

from engine.chats import find_hits
from ui.desktop.theme import theme

_MOST_HIGHLIGHTS = 50
_TALLEST_ESTIMATE = 400_000  # Qt's layouts cannot place anything much taller


def estimate_height(widget: QWidget, text: str, start: int = 0) -> int:
    """Return about how tall the text from `start` on would be in this widget, without laying it out."""
    lines = text.count("\n", start) * 0.8 + (len(text) - start) / 110 + 1
    return min(_TALLEST_ESTIMATE, int(lines * widget.fontMetrics().lineSpacing() * 1.25))


class TextView(QTextBrowser):
    """Selectable, read-only text. It is as tall as its content, so that only the transcript scrolls vertically."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._query, self._is_phrase = "", False
        self.setAccessibleName(name)
        self.setOpenLinks(False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setMinimumWidth(1)
        self.document().setDocumentMargin(1)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.horizontalScrollBar().rangeChanged.connect(self._fit)

    def show_html(self, html: str) -> None:
        """Replace the text. The matches of a search stay marked."""
        self.setHtml(html)
        self._fit()
        if self._query:
            self.highlight(self._query, is_phrase=self._is_phrase)

    def plain_text(self, start: int = 0, end: int | None = None) -> str:
        """Return the text between two positions, with each formula as its source and tabs between a table's cells."""
        document, parts = self.document(), []
        end = document.characterCount() - 1 if end is None else end
        block = document.findBlock(start)
        while block.isValid() and block.position() <= end:
            if block.position() > start:
                cursor = QTextCursor(block)
                cell = table.cellAt(cursor) if (table := cursor.currentTable()) else None
                parts.append("\t" if cell and cell.column() else "\n")
            for fragment in (each.fragment() for each in cast(Iterable[QTextBlock.iterator], block)):
                first, last = (max(0, at - fragment.position()) for at in (start, end))
                text = (
                    fragment.text().encode("utf-16-le", "replace")[2 * first : 2 * last].decode("utf-16-le", "replace")
                )
                look = fragment.charFormat()
                parts.append(self.source_of_image(look) * len(text) if look.isImageFormat() else text)
            block = block.next()
        return "".join(parts).replace("\u2028", "\n")

    def source_of_image(self, look: QTextCharFormat) -> str:
        """Return the text that an image in the document stands for."""
        return ""

    def createMimeDataFromSelection(self) -> QMimeData:
        """Copy the selection. One with a formula is copied only as plain text, which holds the formula's source."""
        cursor = self.textCursor()
        if "\ufffc" not in cursor.selectedText():
            return super().createMimeDataFromSelection()
        data = QMimeData()
        data.setText(self.plain_text(cursor.selectionStart(), cursor.selectionEnd()))
        return data

    def highlight(self, query: str, *, is_phrase: bool = False, current: int | None = None) -> list[int]:
        """Mark the matches of a search, the `current` one more strongly, and return the y position of each."""
        self._query, self._is_phrase = query, is_phrase
        text, colours, selections = self.toPlainText(), theme().colours, list[QTextEdit.ExtraSelection]()
        for number, span in enumerate(find_hits(query, text, _MOST_HIGHLIGHTS, is_phrase=is_phrase)):
            start, end = (len(text[:at].encode("utf-16-le", "replace")) // 2 for at in span)  # in UTF-16 units
            cursor, look, selection = QTextCursor(self.document()), QTextCharFormat(), QTextEdit.ExtraSelection()
            cursor.setPosition(start)
            cursor.setPosition(end, QTextCursor.MoveMode.KeepAnchor)
            look.setBackground(QColor(colours.accent if number == current else colours.hit))
            if number == current:
                look.setForeground(QColor(colours.on_accent))
            look.setFontUnderline(True)
            selection.cursor, selection.format = cursor, look
            selections.append(selection)
        self.setExtraSelections(selections)
        return [self.cursorRect(selection.cursor).top() for selection in selections]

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
        if self.document().isEmpty():  # it keeps its estimated height until it is drawn
            return
        bar = self.horizontalScrollBar()
        self.setFixedHeight(
            math.ceil(self.document().size().height()) + (bar.sizeHint().height() if bar.maximum() else 0)
        )
