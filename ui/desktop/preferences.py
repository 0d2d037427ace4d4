"""The dialog for the settings of the whole app. Each setting applies as soon as it is changed."""

import asyncio
import sys
from collections.abc import Callable
from typing import get_args

import shiboken6
from PySide6.QtWidgets import QCheckBox, QDialog, QFormLayout, QWidget

from engine.base import Progress, Theme
from engine.runtimes import WINML_NAME
from ui.desktop import dialogs
from ui.desktop.about import AboutDialog
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import LONGEST_IDLE_MINUTES, Controller
from ui.desktop.theme import TEXT_PERCENTS, theme
from ui.desktop.widgets import Button, Dropdown, Label, SpinBox, caption_for, column, row

_BACKENDS = {"auto": "Automatic", "direct": "Direct (DML Chat's own loop)", "genai": "ONNX Runtime GenAI"}
_ABOUT_BACKENDS = (
    "The backend is the code that runs the model. Automatic checks both once on your GPU, and keeps the one that is "
    "right and faster."
)
_ABOUT_WINDOWS_ML = (
    "This is Microsoft's newer packaging of DirectML. It is downloaded once (about 70 MB), and Microsoft's terms for "
    "it apply."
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
        self.windows_ml = QCheckBox("Use the Windows ML runtime")
        self.windows_ml.setChecked(controller.service.host.options.runtime == WINML_NAME)
        self.windows_ml.clicked.connect(self._on_windows_ml_clicked)
        self._progress = ActivityBar(self._on_cancelled)
        self._switching: asyncio.Task[None] | None = None
        self._about_windows_ml = Label(_ABOUT_WINDOWS_ML, "small", wrap=True)
        for widget in self.windows_ml, self._about_windows_ml:
            form.addRow(widget)
            form.setRowVisible(widget, sys.platform == "win32")
        form.addRow(self._progress)
        form.addRow(caption_for(self.backend), self.backend)
        for line in Label(_ABOUT_BACKENDS, "small", wrap=True), self.guess_ahead, self.quick_prefill:
            form.addRow(line)
        form.addRow(Label(_ABOUT_THE_CPU, "small", wrap=True))
        buttons = row(
            Button("Keyboard shortcuts", show_shortcuts, "keyboard-outline"),
            Button("About", lambda: dialogs.show(AboutDialog(controller, self)), "information-outline"),
            None,
            Button("Close", self.accept),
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

    def _on_windows_ml_clicked(self, is_on: bool) -> None:
        async def switch() -> None:
            service = self._controller.service
            try:
                if is_on:
                    await service.add_runtime(WINML_NAME, show)
                await service.use_runtime(WINML_NAME if is_on else None)
            finally:
                if shiboken6.isValid(self):  # the dialog may have been closed meanwhile
                    self._progress.show_progress(None)
                    self.windows_ml.setEnabled(True)
                    self.windows_ml.setChecked(service.host.options.runtime == WINML_NAME)

        def show(progress: Progress) -> None:
            if shiboken6.isValid(self):
                self._progress.show_progress(progress)

        self.windows_ml.setEnabled(False)
        self._switching = self._controller.spawn(switch())

    def _on_cancelled(self) -> None:
        if self._switching:
            self._switching.cancel()

    def _on_theme_chosen(self) -> None:
        theme().choose(self.theme.currentData())
        self._controller.remember(theme=self.theme.currentData())
