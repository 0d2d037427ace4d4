"""Material Design icons, drawn from the font that QtAwesome ships.

QtAwesome itself is not imported. Importing it makes PySide build every one of Qt's classes, which would take a third of
the app's start-up time.
"""

import functools
import importlib.util
import json
from pathlib import Path

from PySide6.QtCore import QRect, QSize, Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QIconEngine, QPainter, QPixmap

_GLYPH_TO_BOX = 0.9


@functools.cache
def icon(name: str, colour: str, disabled_colour: str) -> QIcon:
    """Return the Material Design icon with this name, such as "bug-outline", in the given colours."""
    return QIcon(_Glyph(name, colour, disabled_colour))


class _Glyph(QIconEngine):
    """Draws one character of the icon font at whatever size Qt asks for, so the icon is sharp on any screen."""

    def __init__(self, name: str, colour: str, disabled_colour: str) -> None:
        super().__init__()
        self._look = name, colour, disabled_colour

    def paint(self, painter: QPainter, rect: QRect, mode: QIcon.Mode, state: QIcon.State) -> None:
        painter.drawPixmap(rect, self.pixmap(rect.size() * painter.device().devicePixelRatioF(), mode, state))

    def pixmap(self, size: QSize, mode: QIcon.Mode, state: QIcon.State) -> QPixmap:
        name, colour, disabled_colour = self._look
        return _draw(name, disabled_colour if mode == QIcon.Mode.Disabled else colour, size.width(), size.height())

    def clone(self) -> QIconEngine:
        return _Glyph(*self._look)


@functools.cache
def _draw(name: str, colour: str, width: int, height: int) -> QPixmap:
    family, codes = _font()
    pixmap, font = QPixmap(width, height), QFont(family)
    pixmap.fill(Qt.GlobalColor.transparent)
    font.setPixelSize(max(1, round(height * _GLYPH_TO_BOX)))
    font.setStyleStrategy(QFont.StyleStrategy.NoSubpixelAntialias)
    with QPainter(pixmap) as painter:
        painter.setFont(font)
        painter.setPen(QColor(colour))
        painter.drawText(pixmap.rect(), Qt.AlignmentFlag.AlignCenter, chr(int(codes[name], 16)))
    return pixmap


@functools.cache
def _font() -> tuple[str, dict[str, str]]:
    """Load the icon font. Return its family name, and the hexadecimal code point of each icon by name."""
    package = importlib.util.find_spec("qtawesome")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="qtawesome")
    folder = Path(package.origin).with_name("fonts")
    font, codes = (next(folder.glob(f"materialdesignicons6-*.{kind}")).read_bytes() for kind in ("ttf", "json"))
    return QFontDatabase.applicationFontFamilies(QFontDatabase.addApplicationFontFromData(font))[0], json.loads(codes)
