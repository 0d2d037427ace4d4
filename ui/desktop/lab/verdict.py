"""In the side panel: whether the GPU's results were seen to match the CPU's."""

from PySide6.QtWidgets import QWidget

from ui.desktop.controller import Controller


class VerdictRow(QWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.hide()
