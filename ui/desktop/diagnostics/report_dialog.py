"""Write a report at one click, and say where it is."""

import time

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QDialog, QWidget

from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Label, column, row


class ReportDialog(QDialog):
    def __init__(self, controller: Controller, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Report")
        self.setMinimumWidth(520)
        self.path = controller.service.home / "reports" / f"dmlchat-report-{time.strftime('%Y%m%d-%H%M%S')}.zip"
        self.status = Label("Writing the report…", wrap=True)
        show = Button("Show in folder", lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(self.path.parent)))
        self.setLayout(
            column(Label("Report", "heading"), self.status, row(None, show, Button("Close", self.close)), margins=20)
        )
        controller.spawn(self._write(controller))

    async def _write(self, controller: Controller) -> None:
        await controller.service.report(self.path)
        self.status.setText(f"Versions, devices, the last Outcome and the worker's log are in\n{self.path}")
