"""An on-off switch. To the keyboard and to a screen reader it is a check box."""

from PySide6.QtCore import QPoint, QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QCheckBox, QSizePolicy

from ui.desktop.theme import theme


class Switch(QCheckBox):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)

    def sizeHint(self) -> QSize:
        return QSize(theme().widened(50), theme().widened(30))

    def hitButton(self, point: QPoint) -> bool:
        return self.rect().contains(point)

    def paintEvent(self, event: QPaintEvent) -> None:
        colours, track, is_on = theme().colours, QRectF(self.rect()).adjusted(2, 2, -2, -2), self.isChecked()
        radius = track.height() / 2
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            edge = colours.text if self.hasFocus() else colours.accent if is_on else colours.muted
            painter.setPen(QPen(QColor(edge), 1.5))
            painter.setBrush(QColor(colours.accent if is_on else colours.bubble))
            painter.drawRoundedRect(track, radius, radius)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(colours.on_accent if is_on else colours.muted))
            centre = QPointF(track.right() - radius if is_on else track.left() + radius, track.center().y())
            painter.drawEllipse(centre, radius - 4, radius - 4)
