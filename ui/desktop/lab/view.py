"""The Lab view."""

from pathlib import Path

from PySide6.QtWidgets import QWidget

from engine.diagnostics.last_run import Run
from ui.desktop.controller import Controller


class LabView(QWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.run: Run | None = None

    def open_run(self, run: Run) -> None:
        self.run = run

    def open(self, path: Path) -> None:
        raise NotImplementedError
