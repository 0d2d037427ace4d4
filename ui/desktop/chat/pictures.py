"""Show an attached image: small in a message, and large in a dialog. It is decoded on a thread."""

import asyncio
import contextlib
from collections.abc import Callable

from PySide6.QtCore import QRectF, QSize, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPaintEvent, QPixmap
from PySide6.QtWidgets import QSizePolicy, QWidget

from engine import prompt
from engine.base import UserError, off_loop
from engine.prompt import Attachment
from ui.desktop import dialogs
from ui.desktop.theme import theme
from ui.desktop.widgets import Button

_SMALL_SIDE, _LARGE_SIDE = 480, 1600  # in pixels, which is enough for a screen at 200%
_HEIGHT, _MOST_WIDTH = 140, 240


def load_picture(owner: QWidget, file: Attachment, show: Callable[[QPixmap], object], side: int = _SMALL_SIDE) -> None:
    """Call `show` with the image, unless `owner` is gone by then or an import has brought a damaged image."""

    async def load() -> None:
        with contextlib.suppress(UserError):
            (pixmap := QPixmap()).loadFromData(await off_loop(lambda: prompt.preview(file.image or b"", side)))
            show(pixmap)

    task = asyncio.ensure_future(load())
    owner.destroyed.connect(lambda: task.cancel())


def show_picture(parent: QWidget, file: Attachment) -> None:
    view = _Scaled()
    load_picture(view, file, view.show_pixmap, _LARGE_SIDE)
    dialogs.show_sheet(parent, file.name, view, 560)


class Thumbnail(Button):
    """An image in a message that was sent. Its height is fixed, so that the chat does not jump when it appears."""

    def __init__(self, file: Attachment) -> None:
        super().__init__("", lambda: show_picture(self.window(), file), "image-outline", "flat")
        self.describe(f"Show the image {file.name}")
        self.pixmap = QPixmap()
        load_picture(self, file, self._show_pixmap)

    def sizeHint(self) -> QSize:
        width = _HEIGHT * self.pixmap.width() // self.pixmap.height() if self.pixmap else _HEIGHT
        return QSize(theme().widened(min(max(width, 32), _MOST_WIDTH)), theme().widened(_HEIGHT))

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.pixmap.isNull() or self.hasFocus():
            super().paintEvent(event)
        _paint(self, self.pixmap, 3)

    def _show_pixmap(self, pixmap: QPixmap) -> None:
        self.pixmap = pixmap
        self.updateGeometry()
        self.update()


class _Scaled(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._pixmap = QPixmap()
        self.setMinimumSize(120, 90)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_pixmap(self, pixmap: QPixmap) -> None:
        self._pixmap = pixmap
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        _paint(self, self._pixmap, 0)


def _paint(widget: QWidget, pixmap: QPixmap, margin: int) -> None:
    """Paint all of an image in the middle of a widget, with round corners."""
    room = QRectF(widget.rect()).adjusted(margin, margin, -margin, -margin)
    place = QRectF(room.topLeft(), pixmap.size().toSizeF().scaled(room.size(), Qt.AspectRatioMode.KeepAspectRatio))
    place.moveCenter(room.center())
    (outline := QPainterPath()).addRoundedRect(place, 8, 8)
    with QPainter(widget) as painter:
        painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
        painter.setClipPath(outline)
        painter.drawPixmap(place, pixmap, QRectF(pixmap.rect()))
