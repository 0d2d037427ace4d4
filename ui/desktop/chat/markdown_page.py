"""The widget that shows one page of a message. `markdown.paging` explains why messages have pages."""

import html
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from PySide6.QtCore import QRectF, QSize, Qt, QTimer, QUrl
from PySide6.QtGui import (
    QColor,
    QCursor,
    QDesktopServices,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextBlock,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
    QTextFrame,
    QTextTable,
)
from PySide6.QtWidgets import QToolTip, QWidget

from ui.desktop.chat import markdown, page_style
from ui.desktop.chat.backlog import backlog, is_on_screen
from ui.desktop.chat.formula_painter import FormulaPainter
from ui.desktop.chat.text_view import TextView, estimate_height
from ui.desktop.theme import theme
from ui.desktop.widgets import CopyButton, Label, row

_BEYOND_PIXELS = 40  # a code block that continues on the next page is painted this far past the edge, to hide its end
_WAIT_MS = 60


class CodeHeader(QWidget):
    """The strip at the top of a code block, with its language and a Copy button."""

    def __init__(self, parent: QWidget, code: Callable[[], str]) -> None:
        super().__init__(parent)
        self.language, self.copy = Label(role="small"), CopyButton(code)
        self.copy.setAccessibleName("Copy code")
        self.setLayout(row(self.language, None, self.copy, margins=(12, 3, 5, 0)))
        self.setCursor(Qt.CursorShape.ArrowCursor)


class MarkdownPage(TextView):
    """Shows one page of a message: prose, tables, links, formulas and code blocks.

    Code is in the same document as the prose, so that a selection can span both. The box around a code block is painted
    behind the text, and its CodeHeader is laid over it.
    """

    def __init__(self, name: str, joint: markdown.Joint, *, is_typed: bool = False) -> None:
        self.headers: list[CodeHeader] = []
        self.joint, self._is_typed = joint, is_typed
        self._following: MarkdownPage | None = None
        super().__init__(name)
        self._source, self._is_growing = "", False
        self._shown: str | None = None  # the source that the document shows, or None if it must be rendered afresh
        self._is_exact = True  # not while words have been appended to the document without rendering it
        self._code: list[markdown.CodeBlock] = []
        self._has_quote = False
        self._formulas = FormulaPainter(self.document())
        self._awaited: set[Future[Any]] = set()  # lexers and formulas that the page was drawn without
        self._wait = QTimer(self, singleShot=True, interval=_WAIT_MS)
        self._wait.timeout.connect(self._on_waited)
        self.anchorClicked.connect(self._on_link_clicked)
        self.highlighted.connect(self._on_link_hovered)
        self.horizontalScrollBar().valueChanged.connect(self._place_headers)
        theme().changed.connect(self._on_theme_changed)

    @property
    def is_settled(self) -> bool:
        """Whether the page shows its source, and waits for no colours and no formula."""
        return self._shown == self._source and not self._awaited

    def set_source(self, source: str, *, growing: bool = False) -> None:
        """Set the Markdown that the next `draw` shows."""
        self._source, self._is_growing = source, growing

    def end_with(self, source: str, following: "MarkdownPage") -> None:
        """Set the page's final source. A code block that `following` continues looks like one, and is copied as one."""
        self._source, self._is_growing, self._following, self._shown = source, False, following, None

    def stand_in_for(self, text: str, start: int = 0) -> None:
        """Take the height that the text from `start` on is likely to need."""
        self.setFixedHeight(estimate_height(self, text, start))

    def draw_later(self) -> None:
        """Leave the drawing to the backlog. Its formulas are typeset only when the page comes on the screen."""
        if self.document().isEmpty():
            self.stand_in_for(self._source)
        backlog().add(self, self._update)

    def draw(self) -> None:
        self._update()
        if len(self.headers) != len(self._code):
            self._make_headers()
        self._await(self._formulas.request_missing())

    def _update(self) -> None:
        """Bring the document up to date, and keep whatever the reader has selected.

        While the reply is growing, new plain words are just appended, which costs far less than rendering the page.
        """
        self._fit_width()
        if self._source == self._shown and (self._is_growing or self._is_exact):
            return
        may_append = self._is_growing and self.document().lastBlock().length() > 1
        added = markdown.plain_addition(self._shown, self._source) if may_append and self._shown else None
        self._shown, self._is_exact = self._source, added is None
        cursor = self.textCursor()
        anchor, position = cursor.anchor(), cursor.position()
        if added is None:
            self._render()
        else:
            cursor.movePosition(QTextCursor.MoveOperation.End)
            cursor.insertText(added)
        if anchor != position:  # restore the reader's selection
            cursor, end = self.textCursor(), self.document().characterCount() - 1
            cursor.setPosition(min(anchor, end))
            cursor.setPosition(min(position, end), QTextCursor.MoveMode.KeepAnchor)
            self.setTextCursor(cursor)
        if self._formulas.has_formulas and not self._is_growing:  # to a screen reader, a typeset formula is a blank
            self.setAccessibleDescription(self.plain_text())

    def _render(self) -> None:
        rendered = self._rendered()
        self._code, self._has_quote = rendered.blocks, "<blockquote>" in rendered.html
        self.document().setIndentWidth(page_style.list_indent())
        self.document().setDefaultStyleSheet(page_style.style_sheet(is_typed=self._is_typed))
        self.show_html(rendered.html)
        self._await(rendered.awaited)
        if self.headers or is_on_screen(self):
            self._make_headers()

    def _make_headers(self) -> None:
        """Give each code block its header. Widgets are costly, so a long message gets them only where it is read."""
        while len(self.headers) > len(self._code):
            self.headers.pop().deleteLater()
        for index in range(len(self.headers), len(self._code)):
            self.headers.append(CodeHeader(self, partial(self._whole_code, index)))
        for index, (header, block) in enumerate(zip(self.headers, self._code, strict=True)):
            header.language.setText(block.language or "code")
            header.setVisible(index > 0 or not self.joint.in_code)
        self._place_headers()

    def _rendered(self) -> markdown.Rendered:
        joints, style = (self.joint, self._next_joint), theme().colours.code_style
        return markdown.render(self._source, style, self._formulas.html_of, joints, is_typed=self._is_typed)

    @property
    def _next_joint(self) -> markdown.Joint:
        return self._following.joint if self._following else markdown.Joint()

    def _await(self, futures: list[Future[Any]]) -> None:
        self._awaited.update(futures)
        if self._awaited and not self._wait.isActive():
            self._wait.start()

    def _on_waited(self) -> None:
        if all(future.done() for future in self._awaited):
            self._awaited, self._shown = set(), None
            self.draw_later()
        else:
            self._wait.start()

    def _whole_code(self, index: int) -> str:
        """Return the text of a code block, with its rest from the following pages, which may not be drawn yet."""
        page, parts, is_last = self, [self._code[index].text], index == len(self._code) - 1
        while is_last and page._following and page._following.joint.in_code:
            page = page._following
            blocks = markdown.code_blocks(page.joint.lead + page._source, is_typed=self._is_typed)
            parts += "" if page.joint.in_line else "\n", *(block.text for block in blocks[:1])
            is_last = len(blocks) == 1
        return "".join(parts)

    def source_of_image(self, look: QTextCharFormat) -> str:
        return self._formulas.source_of(look)

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Lay out the text for a new width. A long message leaves that to the backlog, for its pages off the screen."""
        is_long = self._following and self._following._following
        if is_long and event.size().width() != event.oldSize().width() and not is_on_screen(self):
            backlog().add(self, self._update)
        else:
            super().resizeEvent(event)
            self._place_headers()

    def _fit_width(self) -> None:
        if self.isVisible() and self.document().textWidth() != self.viewport().width():
            super().resizeEvent(QResizeEvent(self.viewport().size(), QSize()))
            self._place_headers()

    def paintEvent(self, event: QPaintEvent) -> None:
        self._await(self._formulas.request_missing())
        if len(self.headers) != len(self._code):
            backlog().add(self, self.draw)
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QColor(theme().colours.border))
            painter.setBrush(QColor(theme().colours.code))
            for index, box in enumerate(self._code_boxes(self.document().rootFrame())):
                if self._next_joint.in_code and index == len(self._code) - 1:
                    box.adjust(0, 0, 0, _BEYOND_PIXELS)
                painter.drawRoundedRect(box.adjusted(0.5, 0.5, -0.5, -0.5), 8, 8)
            for bar in self._quote_bars():
                painter.fillRect(bar, QColor(theme().colours.border_strong))
        super().paintEvent(event)

    def _quote_bars(self) -> Iterator[QRectF]:
        """Yield the bar to the left of each block in a quote. It reaches the next block if that is quoted too."""
        block = self.document().begin() if self._has_quote else QTextBlock()
        while block.isValid():
            if _is_quoted(block):
                box = self.document().documentLayout().blockBoundingRect(block)
                end = self.document().documentLayout().blockBoundingRect(block.next()).top()
                yield QRectF(2, box.top(), 3, (end if _is_quoted(block.next()) else box.bottom()) - box.top())
            block = block.next()

    def _code_boxes(self, parent: QTextFrame) -> Iterator[QRectF]:
        """Yield the rectangle around each code block, with room for its header, in the viewport's coordinates."""
        for child in parent.childFrames():
            if isinstance(child, QTextTable) and child.format().border() == 0:
                layout = self.document().documentLayout()
                first, last = (
                    layout.blockBoundingRect(c.block())
                    for c in (child.firstCursorPosition(), child.lastCursorPosition())
                )
                box = first.united(last).adjusted(-12, -page_style.header_height() - 2, 12, 10)
                yield box.translated(-self.horizontalScrollBar().value(), 0)

    def _place_headers(self) -> None:
        for header, box in zip(self.headers, self._code_boxes(self.document().rootFrame()), strict=False):
            header.setGeometry(int(box.left()), int(box.top()), int(box.width()), page_style.header_height())

    def _on_theme_changed(self) -> None:
        self._shown = None
        if is_on_screen(self):
            self._update()
        elif self._source:
            self.draw_later()

    def _on_link_hovered(self, url: QUrl) -> None:
        address = html.escape(url.toString())
        QToolTip.showText(QCursor.pos(), address and f"<p style='white-space: pre-wrap'>{address}</p>", self)

    def _on_link_clicked(self, url: QUrl) -> None:
        if markdown.WEB_LINK.match(url.toString()):
            QDesktopServices.openUrl(url)


def _is_quoted(block: QTextBlock) -> bool:
    return block.isValid() and block.blockFormat().hasProperty(QTextFormat.Property.BlockQuoteLevel)
