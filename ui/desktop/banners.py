"""Banners: messages that float over a view until they are dismissed, so that nothing moves when one appears."""

from collections.abc import Callable

from PySide6.QtCore import QEvent, QObject, QPointF, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QFrame, QGraphicsDropShadowEffect, QScrollArea, QWidget

from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Icon, IconButton, Label, announce, column, frame, row

_WIDTH, _MARGIN = 700, 4
_SHADOW_MARGINS = (12, 6, 12, 14)


class Notice(QFrame):
    """A banner for a warning, which screen readers announce."""

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "notice")
        self.label = Label(wrap=True)
        dismiss = column(IconButton("Dismiss", "close", self.hide), None)
        self.setLayout(row(Icon("alert-outline", "warning"), self.label, dismiss, spacing=10, margins=(12, 8, 8, 8)))
        self.hide()

    def show_text(self, text: str) -> None:
        self.label.setText(text)
        self.show()
        announce(self, text)


class Suggestion(QFrame):
    """A banner for good news, with one button that acts on it."""

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self._action: Callable[[], object] = self.hide
        self.label, self.accept = Label(wrap=True), Button("", self._on_accepted)
        icon, dismiss = Icon("check-circle-outline", "accent"), IconButton("Dismiss", "close", self.hide)
        self.setLayout(row(icon, self.label, self.accept, dismiss, spacing=10, margins=(12, 8, 8, 8)))
        self.hide()

    def offer(self, text: str, button: str, action: Callable[[], object]) -> None:
        self._action = action
        self.label.setText(text)
        self.accept.present(button, "")
        self.show()
        announce(self, text)

    def _on_accepted(self) -> None:
        self.hide()
        self._action()


class Banners(QScrollArea):
    """Stacks banners over another widget. It is as tall as those that show, and scrolls if they do not all fit."""

    def __init__(self, *banners: QWidget) -> None:
        super().__init__()
        self._banners, self._stack = banners, column(*banners, spacing=6, margins=_SHADOW_MARGINS)
        self._clearance: Callable[[], int] | None = None
        self.setWidget(content := frame(self._stack))
        content.setAutoFillBackground(False)
        self.setWidgetResizable(True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        for banner in banners:
            banner.installEventFilter(self)
            shadow = QGraphicsDropShadowEffect(banner, blurRadius=18, color=QColor(0, 0, 0, 70), offset=QPointF(0, 3))
            banner.setGraphicsEffect(shadow)

    def float_over(self, area: QWidget, *, above_bottom: Callable[[], int] | None = None) -> None:
        """Float at the top of `area`, or as many pixels above its bottom as `above_bottom` returns."""
        self._clearance = above_bottom
        if area is not (earlier := self.parentWidget()):
            if earlier:
                earlier.removeEventFilter(self)
            self.setParent(area)
            area.installEventFilter(self)
        self._place()

    def dismiss(self) -> None:
        for banner in self._banners:
            banner.hide()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        kind = event.type()
        if kind in (QEvent.Type.ShowToParent, QEvent.Type.HideToParent, QEvent.Type.LayoutRequest) or (
            kind == QEvent.Type.Resize and watched is self.parent()
        ):
            if watched in self._banners:  # never for the area's events: this sends it another, and so on for ever
                self._stack.invalidate()
            self._place()
        return super().eventFilter(watched, event)

    def _place(self) -> None:
        if not (area := self.parentWidget()):
            return
        if all(banner.isHidden() for banner in self._banners):
            self.hide()
            return
        clearance = self._clearance() if self._clearance else 0
        width = min(theme().widened(_WIDTH), area.width() - 2 * _MARGIN)
        wanted = max(self._stack.totalHeightForWidth(width), self._stack.totalMinimumSize().height())
        height = min(wanted, area.height() - clearance - 2 * _MARGIN)
        top = area.height() - clearance - _MARGIN - height if self._clearance else _MARGIN
        self.setGeometry((area.width() - width) // 2, top, width, height)
        self.show()
        self.raise_()
