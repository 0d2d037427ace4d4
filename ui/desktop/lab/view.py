"""The Lab view, which lays out the tabs of the lab's tools.

A job in the lab starts workers of its own, so the user can go on chatting while it runs.
"""

import re
from collections.abc import Callable
from pathlib import Path

from PySide6.QtWidgets import QTabWidget, QWidget

from engine.diagnostics import Run
from ui.desktop.activity import ActivityBar
from ui.desktop.banners import Banners, Notice
from ui.desktop.controller import Controller
from ui.desktop.dialogs import confirm
from ui.desktop.lab.bisect_pane import BisectPane
from ui.desktop.lab.case_bar import CaseBar
from ui.desktop.lab.compare_pane import ComparePane
from ui.desktop.lab.matrix_pane import MatrixPane
from ui.desktop.lab.parts import Pane
from ui.desktop.lab.probe_pane import ProbePane
from ui.desktop.lab.replay_pane import ReplayPane
from ui.desktop.lab.runtimes_pane import RuntimesPane
from ui.desktop.lab.script_pane import ScriptPane
from ui.desktop.lab.shrink_pane import ShrinkPane
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import centred, column


class LabView(QWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.bench = bench = Workbench(controller)
        self.case_bar, self.notice, self.activity = CaseBar(bench), Notice(), ActivityBar(bench.cancel)
        self.replay, self.matrix, self.bisect = ReplayPane(bench), MatrixPane(bench), BisectPane(bench)
        self.shrink, self.compare, self.probe = ShrinkPane(bench), ComparePane(bench), ProbePane(bench)
        self.script, self.runtimes, self.tabs = ScriptPane(bench), RuntimesPane(bench), QTabWidget()
        for name in "replay", "matrix", "bisect", "shrink", "compare", "probe", "script", "runtimes":
            self.tabs.addTab(getattr(self, name), name.capitalize())
        layout = column(self.tabs, centred(column(self.activity, margins=(20, 4, 20, 8))), spacing=0)
        layout.setStretch(0, 1)
        self.setLayout(layout)
        Banners(self.notice).float_over(self.tabs, above_bottom=lambda: 0)
        self.tabs.currentChanged.connect(self._on_tab_changed)
        bench.progressed.connect(self.activity.show_progress)
        bench.noticed.connect(lambda text: self.notice.show_text(text) if text else self.notice.hide())
        bench.fetch_offered.connect(self._on_fetch_offered)
        self._on_tab_changed()

    def open(self, path: Path) -> None:
        """Open an ONNX file, its inputs or a script in their tabs, and any other file as a Case or a report."""
        if path.suffix.lower() in (".onnx", ".npz", ".npy", ".py"):
            self.tabs.setCurrentWidget(pane := self.script if path.suffix.lower() == ".py" else self.probe)
            pane.open(path)
        else:
            self._show_a_case_pane()
            self.bench.open(path)

    def open_run(self, run: Run) -> None:
        self._show_a_case_pane()
        self.bench.open_run(run)

    def show_probe(self, path: str) -> None:
        """Switch to the Probe tab, and fill in a path that a log gave, unless it leads to another computer."""
        self.tabs.setCurrentWidget(self.probe)
        if path and not re.match(r"[\\/]{2}", path):
            self.probe.file.setText(path)

    def start_comparison(self) -> None:
        """Switch to the Compare tab and start it, as if the user had clicked its button."""
        self.tabs.setCurrentWidget(self.compare)
        self.compare.start.click()

    def _pane(self) -> Pane:
        pane = self.tabs.currentWidget()
        assert isinstance(pane, Pane)
        return pane

    def _show_a_case_pane(self) -> None:
        if not self._pane().needs_case:
            self.tabs.setCurrentWidget(self.replay)

    def _on_tab_changed(self) -> None:
        if self._pane().needs_case:
            self._pane().case_slot.addWidget(self.case_bar)

    def _on_fetch_offered(self, source: str, on_yes: Callable[[], object]) -> None:
        question = f"This Case's model is not in your library. Download {source} from Hugging Face?"
        confirm(self, "Download the model", question, "Download", on_yes)
