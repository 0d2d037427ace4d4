"""The rail: the strip at the window's left edge, with a button for each view and one for the app's settings."""

from collections.abc import Callable

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QFrame, QLabel, QToolButton

from ui.desktop.theme import app_icon, theme
from ui.desktop.widgets import column


class RailButton(QToolButton):
    def __init__(self, text: str, icon: str) -> None:
        super().__init__()
        self._icon = icon
        self.setText(text)
        self.setIconSize(QSize(22, 22))
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.toggled.connect(self._paint_icon)
        theme().changed.connect(self._paint_icon)
        self._paint_icon()

    def set_compact(self, compact: bool) -> None:
        """Show only the icon, with the text as its tooltip, or else both."""
        styles = Qt.ToolButtonStyle
        self.setToolButtonStyle(styles.ToolButtonIconOnly if compact else styles.ToolButtonTextUnderIcon)
        self.setFixedWidth(44 if compact else 80 * max(100, theme().text_percent) // 100)
        self.setToolTip(self.text() if compact else "")

    def _paint_icon(self) -> None:
        self.setIcon(theme().icon(self._icon, "accent" if self.isChecked() else "muted"))


class Rail(QFrame):
    def __init__(self, buttons: list[RailButton], on_settings: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("rail")
        logo = QLabel(alignment=Qt.AlignmentFlag.AlignCenter)
        logo.setPixmap(app_icon().pixmap(34, 34))
        for button in buttons:
            button.setCheckable(True)
            button.setAutoExclusive(True)
        settings = RailButton("Settings", "cog-outline")
        settings.clicked.connect(lambda: on_settings())
        self.setLayout(column(logo, 12, *buttons, None, settings, spacing=4, margins=(6, 12, 7, 10)))

    def set_compact(self, compact: bool) -> None:
        for button in self.findChildren(RailButton):
            button.set_compact(compact)
