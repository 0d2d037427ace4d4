"""The progress bar that every view uses to show what the app is busy with."""

from collections.abc import Callable

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QSizePolicy, QWidget

from engine.events import Progress
from ui.desktop.widgets import Bar, Button, Label, ShortenedLabel, keep_room_for, row
from ui.progress_text import ProgressText


class ActivityBar(QWidget):
    """One line with a task's label, its progress and a Cancel button. Without a task, it leaves its place empty."""

    def __init__(self, on_cancel: Callable[[], object]) -> None:
        super().__init__()
        self._text = ProgressText()
        self.label, self._detail, self._bar = ShortenedLabel(), Label(role="small"), Bar("Progress")
        self._detail.setMinimumWidth(1)
        self._bar.setFixedWidth(96)
        self.cancel = Button("Cancel", on_cancel, role="flat")
        line = row(self.label, self._detail, self._bar, self.cancel, margins=(4, 0, 4, 0))
        line.setStretchFactor(self.label, 1)
        self.setLayout(line)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        keep_room_for(self)
        self._clock = QTimer(self, interval=100)
        self._clock.timeout.connect(self._on_tick)
        self.hide()

    def show_progress(self, progress: Progress | None) -> None:
        """Show the latest progress of a task, or hide the bar if `progress` is None."""
        self._text.update(progress)
        self.setVisible(progress is not None)
        if progress is None:
            self._clock.stop()
            self._bar.set_share(0, 1)  # ends the animation, which would keep an idle app busy
            return
        self.label.setText(progress.label)
        self._bar.set_share(progress.done, progress.total)
        self._on_tick()
        self._clock.start()

    def _on_tick(self) -> None:
        self._detail.setText(self._text.detail())
