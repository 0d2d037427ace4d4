"""What an empty chat shows: the way to a first model, or an invitation to type."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QLabel, QWidget

from engine.events import Progress
from engine.models.names import STARTER
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.theme import app_icon
from ui.desktop.widgets import Button, Label, centred, column, frame, row


class Welcome(QWidget):
    models_requested = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        logo, self._title, self._text = QLabel(), Label(role="title"), Label(role="muted", wrap=True)
        logo.setPixmap(app_icon().pixmap(56, 56))
        for label in logo, self._title, self._text:
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.starter = Button("Get the starter model", lambda: controller.pull(STARTER), "download", "primary")
        other = Button("Use another model", self.models_requested.emit)
        self._buttons = frame(row(None, self.starter, other, None))
        self.activity = ActivityBar(controller.cancel_transfer)
        content = column(logo, self._title, self._text, 8, self._buttons, self.activity, spacing=10, margins=20)
        self.setLayout(column(None, centred(content, 560), None))
        controller.selection_changed.connect(self._on_selection_changed)
        controller.transfer_changed.connect(self._on_transfer_changed)

    def _on_selection_changed(self) -> None:
        has_model = self._controller.model is not None
        self._title.setText("What shall we talk about?" if has_model else "Welcome to DML Chat")
        self._text.setText(
            "The model runs on this computer, and nothing you write leaves it."
            if has_model
            else f"Start with {STARTER.split('/')[1]}, a small and quick model. It is a download of about 700 MB "
            "from Hugging Face, and is converted for your device here."
        )
        self._buttons.setVisible(not has_model)

    def _on_transfer_changed(self, progress: Progress | None) -> None:
        self.activity.show_progress(progress)
        self._buttons.setVisible(progress is None and self._controller.model is None)
