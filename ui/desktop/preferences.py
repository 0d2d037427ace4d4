"""The dialog for the settings of the whole app. Each setting applies as soon as it is changed."""

from collections.abc import Callable
from typing import get_args

from PySide6.QtWidgets import QCheckBox, QDialog, QFormLayout, QWidget

from engine.base import Theme
from ui.desktop.controller import LONGEST_IDLE_MINUTES, Controller
from ui.desktop.theme import TEXT_PERCENTS, theme
from ui.desktop.widgets import Button, Dropdown, Label, SpinBox, caption_for, column, row

_BACKENDS = {"auto": "Automatic", "direct": "Direct (DML Chat's own loop)", "genai": "ONNX Runtime GenAI"}
_ABOUT_BACKENDS = (
    "The backend is the code that runs the model. Automatic checks both once on your GPU, and keeps the one that is "
    "right and faster."
)
_ABOUT_THE_CPU = (
    "These two speed up the direct backend on the CPU, and can change a reply slightly. Guessing helps when the model "
    "corrects or rewrites a text. Quick prefill helps with long prompts, and needs about twice the memory."
)


def set_text_size(controller: Controller, percent: int) -> None:
    """Change the size of all text in the window, and save the choice."""
    theme().set_text_size(percent)
    controller.remember(text_percent=theme().text_percent)


class Preferences(QDialog):
    def __init__(self, controller: Controller, show_shortcuts: Callable[[], None], parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Settings")
        self._controller, settings = controller, controller.service.settings.values
        self.theme, self.text_size = Dropdown("Theme", 16), Dropdown("Text size")
        self.idle = SpinBox("Eject an unused model after", 0, LONGEST_IDLE_MINUTES)
        for choice in get_args(Theme):
            self.theme.addItem("Same as the system" if choice == "system" else choice.capitalize(), choice)
        self.theme.setCurrentIndex(self.theme.findData(settings.theme))
        for percent in TEXT_PERCENTS:
            self.text_size.addItem(f"{percent}%", percent)
        self.text_size.setCurrentIndex(self.text_size.findData(theme().text_percent))
        self.idle.setSuffix(" minutes")
        self.idle.setSpecialValueText("Never")
        self.idle.setKeyboardTracking(False)
        self.idle.setValue(settings.idle_minutes)
        self.backend = Dropdown("Backend", 26)
        self.guess_ahead, self.quick_prefill = QCheckBox("Guess ahead from the chat"), QCheckBox("Quick prefill")
        for backend, title in _BACKENDS.items():
            self.backend.addItem(title, backend)
        self.backend.setCurrentIndex(self.backend.findData(settings.backend))
        self.guess_ahead.setChecked(settings.guess_ahead)
        self.quick_prefill.setChecked(settings.quick_prefill)
        self.titles = QCheckBox("Let the model write the titles of chats")
        self.titles.setChecked(settings.model_writes_titles)
        form = QFormLayout()
        form.setSpacing(10)
        form.setRowWrapPolicy(QFormLayout.RowWrapPolicy.WrapLongRows)
        for field in self.theme, self.text_size, self.idle:
            form.addRow(caption_for(field), field)
        hint = Label(
            "Ejecting a model frees its memory. It loads again with your next message. Choose 0 to keep it loaded.",
            "small",
            wrap=True,
        )
        form.addRow(hint)
        form.addRow(self.titles)
        form.addRow(caption_for(self.backend), self.backend)
        for line in Label(_ABOUT_BACKENDS, "small", wrap=True), self.guess_ahead, self.quick_prefill:
            form.addRow(line)
        form.addRow(Label(_ABOUT_THE_CPU, "small", wrap=True))
        buttons = row(
            Button("Keyboard shortcuts", show_shortcuts, "keyboard-outline"), None, Button("Close", self.accept)
        )
        self.setLayout(column(form, buttons, spacing=12, margins=18))
        self.theme.activated.connect(self._on_theme_chosen)
        self.text_size.activated.connect(lambda: set_text_size(controller, self.text_size.currentData()))
        self.idle.valueChanged.connect(controller.set_idle_minutes)
        self.backend.activated.connect(lambda: controller.set_backend(self.backend.currentData()))
        self.guess_ahead.toggled.connect(lambda is_on: controller.remember(guess_ahead=is_on))
        self.quick_prefill.toggled.connect(lambda is_on: controller.remember(quick_prefill=is_on))
        self.titles.toggled.connect(lambda is_on: controller.remember(model_writes_titles=is_on))
        self.finished.connect(lambda: self.idle.interpretText())

    def _on_theme_chosen(self) -> None:
        theme().choose(self.theme.currentData())
        self._controller.remember(theme=self.theme.currentData())
