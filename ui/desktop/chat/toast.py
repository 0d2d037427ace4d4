"""The one-line message above the message box that follows or confirms an action, such as deleting a chat."""

from collections.abc import Callable

from PySide6.QtWidgets import QFrame

from ui.desktop.widgets import Button, IconButton, ShortenedLabel, announce, row


class Toast(QFrame):
    def __init__(self, on_undo: Callable[[], None]) -> None:
        super().__init__()
        self.setProperty("role", "chip")
        self.label, self.undo = ShortenedLabel(), Button("Undo", on_undo, "undo", "flat")
        self.setLayout(row(self.label, self.undo, IconButton("Dismiss", "close", self.hide), margins=(12, 4, 4, 4)))
        self.hide()

    def say(self, text: str, can_undo: bool) -> None:
        """Show the text, with an Undo button if `can_undo` is set. Empty text hides the message."""
        self.label.setText(text)
        self.undo.setVisible(can_undo)
        self.setVisible(bool(text))
        announce(self, text)
