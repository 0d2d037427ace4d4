"""The Bisect tab, which finds the release of the runtime at which the open Case's result changes."""

from PySide6.QtWidgets import QCheckBox

from engine.case import Case, Outcome
from engine.diagnostics import signature_of
from engine.lab import Bisection, Bisector, Job
from engine.runtimes import PACKAGE_VARIANTS, known_releases, own_runtime
from ui.desktop.lab.parts import Pane, card, grid_of, result_card
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import CopyButton, Dropdown, field, row, set_tooltip

_ABOUT = (
    "Finds the release of the runtime that broke or fixed the Case, and which package is responsible. Each release "
    "to test is downloaded if it is not installed."
)


def release_dropdown(name: str, chosen: str) -> Dropdown:
    """Return a dropdown of the runtime's known releases. It is editable, so that a newer release can be typed in."""
    dropdown = Dropdown(name, 8)
    dropdown.setEditable(True)
    dropdown.setMaxVisibleItems(16)
    dropdown.addItems(
        [str(release) for package_variant in PACKAGE_VARIANTS for release in known_releases(package_variant)[::-1]]
    )
    dropdown.setCurrentIndex(dropdown.findText(chosen))
    return dropdown


class BisectPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.first, self.last = (
            release_dropdown("From release", "0.4.0"),
            release_dropdown("To release", own_runtime().name),
        )
        self.scan = QCheckBox("Test every release")
        set_tooltip(self.scan, "This is slower, but it also finds a failure that came and went between the two.")
        releases, controls = row(field(self.first), field(self.last), None, spacing=10), row(self.scan, None)
        super().__init__(bench, _ABOUT, releases, controls, needs_case=True)
        self.start = self.start_button("Bisect", lambda: bench.begin_with_case(self._run))
        controls.addWidget(self.start)
        self.result: Bisection | None = None

    async def _run(self, job: Job, case: Case) -> None:
        tested: list[tuple[str, tuple[str, str]]] = []

        def on_result(release: str, result: Outcome | str) -> None:
            status, text = (
                ("skipped", result) if isinstance(result, str) else (result.status, str(signature_of(result)))
            )
            tested.append((status, (release, text)))
            self.show_results(card("Tested so far", grid_of(("Release", "Result"), tested)))

        self.result = None
        self.show_results()
        bisector = Bisector(job, case, self.bench.repeat, on_result)
        self.result = result = await bisector.run(
            self.first.currentText(), self.last.currentText(), scan=self.scan.isChecked()
        )
        lines = result.sentences()
        ranges = grid_of(("Releases", "Result"), ((each.status, (each.span, each.result)) for each in result.ranges))
        copied = "\n".join([*(f"{each.span}: {each.result}" for each in result.ranges), *lines])
        title = (
            f"The result changes after {result.last_same}" if result.first_changed else "No release changes the result"
        )
        worst = next((each.status for each in result.ranges if each.status != "ok"), "ok")
        self.show_results(
            result_card(worst, title, lines, ranges, row(CopyButton(lambda: copied, "Copy", ""), None)),
            card("Each release that was tested, in order", grid_of(("Release", "Result"), tested)),
        )
