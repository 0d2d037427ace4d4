"""The icon in the system tray, in which the app stays while its window is closed and its server is on."""

from collections.abc import Callable

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QMenu, QSystemTrayIcon, QWidget

from ui.desktop.server.control import ServerControl
from ui.desktop.single_window import bring_to_front
from ui.desktop.theme import app_icon
from ui.desktop.widgets import add_action


def has_tray() -> bool:
    return QSystemTrayIcon.isSystemTrayAvailable()


class Tray(QSystemTrayIcon):
    def __init__(self, window: QWidget, server: ServerControl, quit_app: Callable[[], None]) -> None:
        super().__init__(app_icon(), window)
        self._window, self._server = window, server
        menu = QMenu(window)
        add_action(menu, "Open DML Chat", lambda: bring_to_front(window))
        add_action(menu, "Copy the server's address", lambda: QGuiApplication.clipboard().setText(server.url or ""))
        menu.addSeparator()
        add_action(menu, "Stop the server and quit", quit_app)
        self.setContextMenu(menu)
        server.controller.closing.connect(self.hide)  # Windows would go on showing the icon of an app that has ended
        self._describe()
        server.changed.connect(self._describe)
        self.activated.connect(self._on_activated)

    def _describe(self) -> None:
        self.setToolTip(f"DML Chat is serving on {self._server.url}")

    def _on_activated(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason != QSystemTrayIcon.ActivationReason.Context:
            bring_to_front(self._window)
