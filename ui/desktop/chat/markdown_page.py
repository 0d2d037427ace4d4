"""The widget that shows one page of a reply as rendered Markdown. `paging` explains why replies have pages."""

from collections.abc import Callable, Iterator
from functools import partial

from PySide6.QtCore import QRectF, Qt, QTimer, QUrl
from PySide6.QtGui import (
    QColor,
    QDesktopServices,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextCursor,
    QTextFrame,
    QTextTable,
)
from PySide6.QtWidgets import QWidget

from ui.desktop.chat import markdown
from ui.desktop.chat.text_view import TextView
from ui.desktop.theme import theme
from ui.desktop.widgets import CopyButton, Label, row, set_tooltip

_HEADER_HEIGHT = 30
_BEYOND_PIXELS = 40  # a code block that continues on the next page is painted this far past the edge, to hide its end
_LEXER_WAIT_MS = 150


class CodeHeader(QWidget):
    """The strip at the top of a code block, with its language and a Copy button."""

    def __init__(self, parent: QWidget, code: Callable[[], str]) -> None:
        super().__init__(parent)
        self.language, self.copy = Label(role="small"), CopyButton(code)
        self.copy.setAccessibleName("Copy code")
        self.setLayout(row(self.language, None, self.copy, margins=(12, 3, 5, 0)))
        self.setCursor(Qt.CursorShape.ArrowCursor)


class MarkdownPage(TextView):
    """Shows one page of a reply: prose, tables, links and code blocks.

    Code is in the same document as the prose, so that a selection can span both. The box around a code block is painted
    behind the text, and its CodeHeader is laid over it.
    """

    def __init__(self, name: str) -> None:
        self.headers: list[CodeHeader] = []
        super().__init__(name)
        self._source, self._is_exact = "", True  # not exact while the document differs from a full rendering
        self._code: list[markdown.CodeBlock] = []
        self._is_joined = self._awaits_lexer = False
        self._following: MarkdownPage | None = None
        self.document().setIndentWidth(26)
        self.document().setDefaultStyleSheet(_style_sheet())
        self.anchorClicked.connect(self._on_link_clicked)
        self.highlighted.connect(self._on_link_hovered)
        self.horizontalScrollBar().valueChanged.connect(self._place_headers)
        theme().changed.connect(self._on_theme_changed)

    def join(self, following: "MarkdownPage") -> None:
        """Mark this page's last code block as continuing on `following`.

        The two parts then look like one block, and its Copy button takes both.
        """
        self._following, following._is_joined, self._is_exact = following, True, False

    def show_markdown(self, source: str, *, growing: bool = False) -> None:
        """Show `source`, and keep whatever the reader has selected.

        While the reply is `growing`, new plain words are just appended, which costs far less than rendering the page.
        """
        if source == self._source and (growing or self._is_exact):
            return
        ends_in_prose = growing and self.document().lastBlock().length() > 1
        added = markdown.plain_addition(self._source, source) if ends_in_prose else None
        self._source, self._is_exact = source, added is None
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

    def _render(self) -> None:
        rendered = markdown.render(self._source, theme().colours.code_style, (self._is_joined, bool(self._following)))
        self._code = rendered.code
        self.setHtml(rendered.html)
        if rendered.lacks_colours and not self._awaits_lexer:
            self._awaits_lexer = True
            QTimer.singleShot(_LEXER_WAIT_MS, self, self._on_lexer_waited_for)
        while len(self.headers) > len(self._code):
            self.headers.pop().deleteLater()
        for index in range(len(self.headers), len(self._code)):
            self.headers.append(CodeHeader(self, partial(self._whole_code, index)))
        for index, (header, block) in enumerate(zip(self.headers, self._code, strict=True)):
            header.language.setText(block.language or "code")
            header.setVisible(index > 0 or not self._is_joined)
        self._place_headers()

    def _whole_code(self, index: int) -> str:
        text = self._code[index].text
        return f"{text}\n{self._following._whole_code(0)}" if self._following and index == len(self._code) - 1 else text

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._place_headers()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QColor(theme().colours.border))
            painter.setBrush(QColor(theme().colours.code))
            for index, box in enumerate(self._code_boxes(self.document().rootFrame())):
                if self._following and index == len(self._code) - 1:
                    box.adjust(0, 0, 0, _BEYOND_PIXELS)
                painter.drawRoundedRect(box.adjusted(0.5, 0.5, -0.5, -0.5), 8, 8)
        super().paintEvent(event)

    def _code_boxes(self, parent: QTextFrame) -> Iterator[QRectF]:
        """Yield the rectangle around each code block, with room for its header, in the viewport's coordinates."""
        for child in parent.childFrames():
            if isinstance(child, QTextTable) and child.format().border() == 0:
                layout = self.document().documentLayout()
                first, last = (
                    layout.blockBoundingRect(c.block())
                    for c in (child.firstCursorPosition(), child.lastCursorPosition())
                )
                box = first.united(last).adjusted(-12, -_header_height() - 2, 12, 10)
                yield box.translated(-self.horizontalScrollBar().value(), 0)

    def _place_headers(self) -> None:
        for header, box in zip(self.headers, self._code_boxes(self.document().rootFrame()), strict=False):
            header.setGeometry(int(box.left()), int(box.top()), int(box.width()), _header_height())

    def _on_theme_changed(self) -> None:
        self.document().setDefaultStyleSheet(_style_sheet())
        self._render()

    def _on_lexer_waited_for(self) -> None:
        self._awaits_lexer = False
        self._render()

    def _on_link_hovered(self, url: QUrl) -> None:
        set_tooltip(self, url.toString())

    def _on_link_clicked(self, url: QUrl) -> None:
        if markdown.WEB_LINK.match(url.toString()):
            QDesktopServices.openUrl(url)


def _header_height() -> int:
    return theme().widened(_HEADER_HEIGHT)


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
        td.code {{ padding: {_header_height() + 2}px 12px 10px 12px; }}
        table.above {{ margin-top: 0; }} td.above {{ padding-top: 0; }}
        table.below {{ margin-bottom: 0; }} td.below {{ padding-bottom: 0; }}
        table.data {{ border-collapse: collapse; border-color: {colours.border_strong}; margin: 4px 0 12px 0; }}
        table.data td, table.data th {{ border: 1px solid {colours.border_strong}; }}
        hr {{ background-color: {colours.border_strong}; }}
        th {{ background-color: {colours.code}; font-weight: 600; }}
    """
