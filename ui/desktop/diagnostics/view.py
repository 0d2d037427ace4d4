"""The Diagnostics view, with its tabs for logs, other programs, crashes, the system check-up and the benchmark."""

import sys

from PySide6.QtWidgets import QTabWidget

from ui.desktop.controller import Controller
from ui.desktop.diagnostics.bench_pane import BenchPane
from ui.desktop.diagnostics.capture_pane import CapturePane
from ui.desktop.diagnostics.crashes_pane import CrashesPane
from ui.desktop.diagnostics.explain_pane import ExplainPane
from ui.desktop.diagnostics.log_pane import LogPane
from ui.desktop.diagnostics.system_pane import SystemPane


class DiagnosticsView(QTabWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.log, self.explain, self.system = LogPane(controller), ExplainPane(controller), SystemPane(controller)
        self.capture, self.crashes, self.bench = CapturePane(controller), CrashesPane(controller), BenchPane(controller)
        self.addTab(self.log, "Live log")
        self.addTab(self.explain, "Explain a log")
        self.addTab(self.capture, "Your program")
        self.addTab(self.crashes, "Recent crashes")
        self.setTabVisible(self.indexOf(self.crashes), sys.platform == "win32")
        self.addTab(self.system, "System")
        self.addTab(self.bench, "Speed")
