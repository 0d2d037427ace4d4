"""The strip at the left: one button for each view, and the choice of theme."""

from functools import partial
from typing import get_args

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QActionGroup
from PySide6.QtWidgets import QFrame, QLabel, QMenu, QToolButton

from engine.settings import Theme
from ui.desktop.controller import Controller
from ui.desktop.theme import app_icon, theme
from ui.desktop.widgets import column


class RailButton(QToolButton):
    def __init__(self, text: str, icon: str) -> None:
        super().__init__()
        self._icon = icon
        self.setText(text)
        self.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        self.setIconSize(QSize(22, 22))
        self.setFixedWidth(80)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.toggled.connect(self._paint_icon)
        theme().changed.connect(self._paint_icon)
        self._paint_icon()

    def _paint_icon(self) -> None:
        self.setIcon(theme().icon(self._icon, "accent" if self.isChecked() else "muted"))


class Rail(QFrame):
    def __init__(self, controller: Controller, buttons: list[RailButton]) -> None:
        super().__init__()
        self.setObjectName("rail")
        self._controller = controller
        logo = QLabel(alignment=Qt.AlignmentFlag.AlignCenter)
        logo.setPixmap(app_icon().pixmap(34, 34))
        for button in buttons:
            button.setCheckable(True)
            button.setAutoExclusive(True)
        self.setLayout(column(logo, 12, *buttons, None, self._theme_button(), spacing=4, margins=(6, 16, 7, 10)))

    def _theme_button(self) -> RailButton:
        button = RailButton("Theme", "theme-light-dark")
        menu, group = QMenu(button), QActionGroup(button)
        for choice in get_args(Theme):
            action = group.addAction(menu.addAction(choice.capitalize(), partial(self._choose, choice)))
            action.setCheckable(True)
            action.setChecked(choice == self._controller.service.settings.values.theme)
        button.setMenu(menu)
        button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        return button

    def _choose(self, choice: Theme) -> None:
        theme().choose(choice)
        self._controller.remember(theme=choice)
