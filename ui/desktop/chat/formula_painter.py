"""Have formulas typeset on a thread, and paint them in a text document.

In the document each part of a formula is an image. It is painted from its outlines, in the size of the text around it,
so it is sharp on any screen.
"""

import functools
import queue
import threading
from concurrent.futures import Future
from string import Template
from typing import TYPE_CHECKING

from PySide6.QtCore import QRect, QRectF, QSizeF
from PySide6.QtGui import QFontInfo, QFontMetrics, QPainter, QPyTextObject, QTextDocument, QTextFormat
from PySide6.QtSvg import QSvgRenderer

from ui.desktop.chat.markdown.formulas import Formula
from ui.desktop.theme import Colours, theme

if TYPE_CHECKING:
    from ui.desktop.chat.markdown.typesetting import Part

_REMEMBERED_FORMULAS = 2000
_FORMULA_TO_TEXT = 1.13  # the letters of the mathematical font are smaller than those of the text, at the same size
_SMALLEST_SCALE = 0.7  # a part that is too wide shrinks this far, and beyond that its page scrolls sideways

_results: dict[Formula, "Future[list[Part]]"] = {}
# The newest request is served first, because it is the most likely to be on the screen.
_requests: "queue.LifoQueue[list[tuple[Formula, Future[list[Part]]]]]" = queue.LifoQueue()


def _request(formulas: list[Formula]) -> None:
    new = [(formula, Future["list[Part]"]()) for formula in formulas if formula not in _results]
    _results.update(new)
    _requests.put(new)
    _start_typesetter()


@functools.cache
def _start_typesetter() -> None:
    def serve() -> None:
        from ui.desktop.chat.markdown.typesetting import typeset  # slow to import, and most chats have no formula

        while True:
            for formula, result in _requests.get():
                result.set_result(typeset(formula.latex, formula.is_display))

    threading.Thread(target=serve, name="formulas", daemon=True).start()


class FormulaPainter(QPyTextObject):
    """Paints the formulas of one document. It takes the place of Qt's painter of images, so no image is ever loaded."""

    def __init__(self, document: QTextDocument) -> None:
        super().__init__(document)
        document.documentLayout().registerHandler(QTextFormat.ObjectTypes.ImageObject.value, self)
        self._images: list[tuple[Part, str]] = []  # each with the source that it stands for
        self._html: dict[Formula, str | None] = {}
        self._missing: dict[Formula, None] = {}

    @property
    def has_formulas(self) -> bool:
        return bool(self._images)

    def html_of(self, formula: Formula) -> str | None:
        """Return the HTML of a formula's images, or None if it cannot be typeset or has not been yet."""
        if formula not in self._html:
            if formula not in _results or not _results[formula].done():
                self._missing[formula] = None
                return None
            first, parts = len(self._images), _results[formula].result()
            self._images += [(part, "" if index else formula.source) for index, part in enumerate(parts)]
            tags = (f'<img src="{name}" style="vertical-align: middle">' for name in range(first, len(self._images)))
            self._html[formula] = "".join(tags) or None
        return self._html[formula]

    def request_missing(self) -> "list[Future[list[Part]]]":
        """Start typesetting the formulas that `html_of` lacked, and return their futures."""
        missing, self._missing = list(self._missing), {}
        if not missing:
            return []
        for old in list(_results)[:-_REMEMBERED_FORMULAS]:
            del _results[old]
        _request(missing)
        return [_results[formula] for formula in missing]

    def source_of(self, look: QTextFormat) -> str:
        """Return the source that an image stands for. The first part of a formula stands for all of it."""
        return self._images[int(look.toImageFormat().name())][1]

    def intrinsicSize(self, document: QTextDocument, position: int, look: QTextFormat) -> QSizeF:
        part, em, drop = self._measure(document, position, look)
        return QSizeF(part.width * em, 2 * max(part.ascent * em - drop, part.descent * em + drop) + 2)

    def drawObject(
        self, painter: QPainter, box: QRectF | QRect, document: QTextDocument, position: int, look: QTextFormat
    ) -> None:
        part, em, drop = self._measure(document, position, look)
        top = round(box.center().y() + drop) - part.ascent * em
        ink = QRectF(box.left(), top, part.width * em, (part.ascent + part.descent) * em)
        _renderer(part.svg, theme().colours).render(painter, ink)

    def _measure(self, document: QTextDocument, position: int, look: QTextFormat) -> "tuple[Part, float, float]":
        """Return an image's part, its font size in pixels, and how far the baseline is below the image's middle."""
        part, font = self._images[int(look.toImageFormat().name())][0], look.toCharFormat().font()
        block = document.findBlock(position)
        depth = block.textList().format().indent() if block.textList() else 0
        room = document.textWidth() - block.blockFormat().leftMargin() - depth * document.indentWidth() - 4
        em = QFontInfo(font.resolve(document.defaultFont())).pixelSize() * _FORMULA_TO_TEXT
        return part, max(_SMALLEST_SCALE * em, min(em, room / part.width)), QFontMetrics(font).xHeight() / 4


@functools.lru_cache(maxsize=256)
def _renderer(svg: str, colours: Colours) -> QSvgRenderer:
    return QSvgRenderer(Template(svg).safe_substitute(vars(colours)).encode())
