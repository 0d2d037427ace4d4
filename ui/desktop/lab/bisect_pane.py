"""The Bisect tab, which finds the release of the runtime at which the open Case's result changes."""

from PySide6.QtWidgets import QCheckBox

from engine.case import Case
from engine.lab import Bisection, Bisector, Job
from engine.runtimes import BARE, PACKAGE_VARIANTS, known_releases, own_runtime
from ui.desktop.lab.bisection_view import BisectionView
from ui.desktop.lab.parts import Pane
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Dropdown, field, row, set_tooltip

_ABOUT = (
    "Finds the release of the runtime that broke or fixed the Case, and which package is responsible. Each release "
    "to test is downloaded if it is not installed."
)
_USUAL_FIRST = "0.4.0"


def release_names(*, bare: bool) -> list[str]:
    """Return the known releases of GenAI, or those of ONNX Runtime alone, the newest first."""
    return [
        str(release) for variant in ([BARE] if bare else PACKAGE_VARIANTS) for release in known_releases(variant)[::-1]
    ]


def release_dropdown(name: str, chosen: str) -> Dropdown:
    """Return a dropdown of the runtime's known releases. It is editable, so that a newer release can be typed in."""
    dropdown = Dropdown(name, 8)
    dropdown.setEditable(True)
    dropdown.setMaxVisibleItems(16)
    dropdown.addItems(release_names(bare=False))
    dropdown.setCurrentIndex(dropdown.findText(chosen))
    return dropdown


class BisectPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.first = release_dropdown("From release", _USUAL_FIRST)
        self.last = release_dropdown("To release", own_runtime().name)
        self.scan = QCheckBox("Test every release")
        set_tooltip(self.scan, "This is slower, but it also finds a failure that came and went between the two.")
        releases, controls = row(field(self.first), field(self.last), None, spacing=10), row(self.scan, None)
        super().__init__(bench, _ABOUT, releases, controls, needs_case=True)
        self.start = self.start_button("Bisect", lambda: bench.begin_with_case(self._run))
        controls.addWidget(self.start)
        self.result: Bisection | None = None
        bench.opened.connect(self._on_opened)
        self._lists_bare = False

    def _on_opened(self) -> None:
        """List the releases of ONNX Runtime for a bare graph, and otherwise those of GenAI."""
        assert self.bench.subject
        if (is_bare := self.bench.subject.case.graph is not None) != self._lists_bare:
            self._lists_bare, names = is_bare, release_names(bare=is_bare)
            ends = (names[-1], own_runtime().bare_name) if is_bare else (_USUAL_FIRST, own_runtime().name)
            for dropdown, chosen in zip((self.first, self.last), ends, strict=True):
                dropdown.clear()
                dropdown.addItems(names)
                dropdown.setCurrentText(chosen)

    async def _run(self, job: Job, case: Case) -> None:
        self.result, view = None, BisectionView(self)
        bisector = Bisector(job, case, self.bench.repeat, view.on_result)
        self.result = await bisector.run(self.first.currentText(), self.last.currentText(), scan=self.scan.isChecked())
        view.show(self.result, job)
