"""Selectable text that is as tall as its content, so that only the transcript scrolls."""

import math
import time
from collections.abc import Iterator
from typing import Any

from PySide6.QtCore import QRectF, Qt, QTimer, QUrl
from PySide6.QtGui import (
    QColor,
    QDesktopServices,
    QFocusEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextCursor,
    QTextFrame,
    QTextOption,
    QTextTable,
)
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QWidget

from ui.desktop.chat import markdown
from ui.desktop.theme import theme
from ui.desktop.widgets import CopyButton, Label, column, row, set_tooltip

_HEADER_HEIGHT = 30
_FRAME_MS = 50


class TextView(QTextBrowser):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setOpenLinks(False)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setMinimumWidth(1)
        self.document().setDocumentMargin(1)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.horizontalScrollBar().rangeChanged.connect(self._fit)

    def loadResource(self, type: int, name: QUrl | str) -> Any:
        return None

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if event.reason() == Qt.FocusReason.MouseFocusReason:  # one selection at a time, as on a web page
            self.setTextCursor(QTextCursor(self.document()))

    def _fit(self) -> None:
        bar = self.horizontalScrollBar()
        self.setFixedHeight(
            math.ceil(self.document().size().height()) + (bar.sizeHint().height() if bar.maximum() else 0)
        )


class CodeHeader(QWidget):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.block = markdown.CodeBlock("", "")
        self._language = Label(role="small")
        self.copy = CopyButton(lambda: self.block.text)
        self.copy.setAccessibleName("Copy code")
        self.setLayout(row(self._language, None, self.copy, margins=(12, 3, 5, 0)))
        self.setCursor(Qt.CursorShape.ArrowCursor)

    def show_block(self, block: markdown.CodeBlock) -> None:
        self.block = block
        self._language.setText(block.language or "code")
        self.show()


class MarkdownPage(TextView):
    """Code lives in the same document as the prose, so a selection can span both. Its frame is painted beneath."""

    def __init__(self) -> None:
        self.headers: list[CodeHeader] = []
        super().__init__("Reply")
        self._source = ""
        self.document().setIndentWidth(26)
        self.anchorClicked.connect(self._on_link_clicked)
        self.highlighted.connect(self._on_link_hovered)
        self.horizontalScrollBar().valueChanged.connect(self._place_headers)
        theme().changed.connect(self._on_theme_changed)

    def show_markdown(self, source: str) -> None:
        self._source = source
        rendered = markdown.render(source, theme().colours.code_style)
        cursor = self.textCursor()
        anchor, position = cursor.anchor(), cursor.position()
        self.document().setDefaultStyleSheet(_style_sheet())
        self.setHtml(rendered.html)
        if anchor != position:  # the reader's selection outlasts the next token
            cursor, end = self.textCursor(), self.document().characterCount() - 1
            cursor.setPosition(min(anchor, end))
            cursor.setPosition(min(position, end), QTextCursor.MoveMode.KeepAnchor)
            self.setTextCursor(cursor)
        while len(self.headers) > len(rendered.code):
            self.headers.pop().deleteLater()
        self.headers += [CodeHeader(self) for _ in rendered.code[len(self.headers) :]]
        for header, block in zip(self.headers, rendered.code, strict=True):
            header.show_block(block)
        self._place_headers()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._place_headers()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QColor(theme().colours.border))
            painter.setBrush(QColor(theme().colours.code))
            for box in self._code_boxes(self.document().rootFrame()):
                painter.drawRoundedRect(box.adjusted(0.5, 0.5, -0.5, -0.5), 8, 8)
        super().paintEvent(event)

    def _code_boxes(self, parent: QTextFrame) -> Iterator[QRectF]:
        for child in parent.childFrames():
            if isinstance(child, QTextTable) and child.format().border() == 0:
                layout = self.document().documentLayout()
                first, last = (
                    layout.blockBoundingRect(c.block())
                    for c in (child.firstCursorPosition(), child.lastCursorPosition())
                )
                box = first.united(last).adjusted(-12, -_HEADER_HEIGHT - 2, 12, 10)
                yield box.translated(-self.horizontalScrollBar().value(), 0)

    def _place_headers(self) -> None:
        for header, box in zip(self.headers, self._code_boxes(self.document().rootFrame()), strict=False):
            header.setGeometry(int(box.left()), int(box.top()), int(box.width()), _HEADER_HEIGHT)

    def _on_theme_changed(self) -> None:
        self.show_markdown(self._source)

    def _on_link_hovered(self, url: QUrl) -> None:
        set_tooltip(self, url.toString())

    def _on_link_clicked(self, url: QUrl) -> None:
        if markdown.WEB_LINK.match(url.toString()):
            QDesktopServices.openUrl(url)


class MarkdownView(QWidget):
    """A reply that grows. Tokens are gathered and shown a frame at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""
        self.pages: list[MarkdownPage] = []
        self._page_start = 0
        self._layout = column(spacing=4)
        self.setLayout(self._layout)
        self._frame = QTimer(self, singleShot=True, interval=_FRAME_MS)
        self._frame.timeout.connect(self.flush)

    def append(self, text: str) -> None:
        self.text += text
        if text and not self._frame.isActive():
            self._frame.start()

    def flush(self) -> None:
        self._frame.stop()
        if not self.text.strip():
            return
        started_s = time.perf_counter()
        if not self.pages:
            self._add_page()
        while end := markdown.page_end(tail := self.text[self._page_start :]):
            self.pages[-1].show_markdown(tail[:end])
            self._page_start += end
            self._add_page()
        self.pages[-1].show_markdown(tail)
        # One huge block cannot be paged, so it is drawn less often instead.
        self._frame.setInterval(max(_FRAME_MS, int(4000 * (time.perf_counter() - started_s))))

    def _add_page(self) -> None:
        self.pages.append(MarkdownPage())
        self._layout.addWidget(self.pages[-1])


def _style_sheet() -> str:
    colours, code = theme().colours, theme().code_font
    monospace = f"font-family: '{code.family()}'; font-size: {code.pointSizeF():.1f}pt"
    return f"""
        p, li {{ line-height: 125%; }}
        p {{ margin: 0 0 8px 0; }}
        ul, ol {{ margin: 0 0 8px 0; }}
        h1, h2, h3, h4, h5, h6 {{ margin: 10px 0 6px 0; font-weight: 600; }}
        h1 {{ font-size: x-large; }} h2 {{ font-size: large; }} h3, h4, h5, h6 {{ font-size: medium; }}
        a {{ color: {colours.accent}; }}
        blockquote {{ color: {colours.muted}; margin-left: 18px; font-style: italic; }}
        code {{ {monospace}; background-color: {colours.bubble}; }}
        pre {{ {monospace}; white-space: pre-wrap; margin: 0; line-height: 110%; }}
        table.code {{ margin-top: 4px; margin-bottom: 12px; }}
        td.code {{ padding: {_HEADER_HEIGHT + 2}px 12px 10px 12px; }}
        table.data {{ border-collapse: collapse; border-color: {colours.border_strong}; margin: 4px 0 12px 0; }}
        table.data td, table.data th {{ border: 1px solid {colours.border_strong}; }}
        hr {{ background-color: {colours.border_strong}; }}
        th {{ background-color: {colours.code}; font-weight: 600; }}
    """
