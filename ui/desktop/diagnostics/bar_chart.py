"""The horizontal bar chart with which the Speed tab compares devices."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QGridLayout, QWidget

from ui.desktop.theme import theme
from ui.desktop.widgets import Label, column, frame, row

_BAR_HEIGHT = 12


class ChartBar(QWidget):
    """One bar, filled to a `share` between 0 and 1 of its width."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share
        self.setFixedHeight(_BAR_HEIGHT)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            for share, colour in (1, theme().colours.bubble), (self.share, theme().colours.accent):
                painter.setBrush(QColor(colour))
                painter.drawRoundedRect(QRectF(0, 0, self.width() * share, _BAR_HEIGHT), 3, 3)


def bar_chart(title: str, hint: str, bars: list[tuple[str, float, str]]) -> QFrame:
    """Return a card with a bar for each (name, value, value as text), scaled so that the largest fills the width."""
    grid, most = QGridLayout(), max(value for _, value, _ in bars)
    grid.setHorizontalSpacing(14)
    grid.setColumnStretch(0, 2)
    grid.setColumnStretch(1, 3)
    grid.setColumnMinimumWidth(2, 104)
    for index, (name, value, text) in enumerate(bars):
        grid.addWidget(Label(name, "muted", wrap=True), index, 0)
        grid.addWidget(ChartBar(value / most), index, 1)
        grid.addWidget(Label(text), index, 2, Qt.AlignmentFlag.AlignRight)
    return frame(column(row(Label(title, "strong"), None, Label(hint, "small")), grid, margins=14), "card")
