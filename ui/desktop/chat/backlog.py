"""Drawing that can wait. It is done a piece at a time, so that the window keeps answering in between."""

import functools
from collections.abc import Callable

import shiboken6
from PySide6.QtCore import QCoreApplication, QObject, QTimer, Signal
from PySide6.QtWidgets import QWidget


class Backlog(QObject):
    """Runs one job in each pass of the event loop. The jobs of widgets that are on the screen come first."""

    ran = Signal(QWidget)  # the widget whose job has just run
    emptied = Signal()

    def __init__(self) -> None:
        super().__init__(QCoreApplication.instance())
        self.jobs: dict[QWidget, Callable[[], object]] = {}
        self._timer = QTimer(self, singleShot=True, interval=1)
        self._timer.timeout.connect(self._run_one)

    def add(self, widget: QWidget, job: Callable[[], object]) -> None:
        """Run `job` soon, in place of any earlier job of this widget, unless the widget is deleted first."""
        self.jobs[widget] = job
        self._timer.start()

    def _run_one(self) -> None:
        self.jobs = {widget: job for widget, job in self.jobs.items() if shiboken6.isValid(widget)}
        try:
            if self.jobs:
                widget = next(filter(is_on_screen, self.jobs), next(reversed(self.jobs)))
                self.jobs.pop(widget)()
                self.ran.emit(widget)
        finally:
            if self.jobs:
                self._timer.start()
            else:
                self.emptied.emit()


@functools.cache
def backlog() -> Backlog:
    return Backlog()


def is_on_screen(widget: QWidget) -> bool:
    return not widget.visibleRegion().isEmpty()
