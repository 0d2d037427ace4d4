"""The Replay tab, which shows what a report says, how this computer differs, and whether the failure comes back."""

from PySide6.QtWidgets import QCheckBox, QFrame, QWidget

from engine.case import Case
from engine.diagnostics import matrix_as_markdown
from engine.inference import outcome_headline
from engine.lab import Difference, Job, Replay, differences, replay_case
from ui.desktop.diagnostics.findings import finding_cards, finding_text
from ui.desktop.lab.parts import Pane, card, grid_of, log_button, outcome_grid, result_card, text_box
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import column, frame, row

_ABOUT = (
    "Runs a Case again, to see whether its failure comes back. It runs exactly as written, without the safety checks "
    "that chat applies. The release of the runtime that it names is installed if it is missing."
)
_SHOWN_FINDINGS = 5


class ReplayPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        controls = row(None)
        super().__init__(bench, _ABOUT, controls, needs_case=True)
        self.start = self.start_button("Replay", lambda: bench.begin_with_case(self._replay))
        controls.addWidget(self.start)
        self.result: Replay | None = None
        self.differences: list[Difference] = []
        self._job: Job | None = None  # that of the result
        bench.opened.connect(self._on_opened)

    def _on_opened(self) -> None:
        self.result, self.differences = None, []
        self._render()
        if (subject := self.bench.subject) and subject.report:
            self.bench.then(lambda job: self._compare(job, subject.case))

    async def _replay(self, job: Job, case: Case) -> None:
        assert self.bench.subject
        self.result = await replay_case(job, case, self.bench.subject.expected, self.bench.repeat)
        self._job = job
        self._render()
        await self._compare(job, case)

    async def _compare(self, job: Job, case: Case) -> None:
        """If a report is open, show how the versions in it differ from those on this computer."""
        if self.bench.subject and (report := self.bench.subject.report):
            self.differences = await differences(
                job, report.versions, case, self.result.outcome if self.result else None
            )
            self._render()

    def _render(self) -> None:
        subject, cards = self.bench.subject, list[QWidget]()
        assert subject
        if self.result:
            outcome, issue = self.result.outcome, self.issue_buttons(self._job) if self._job else []
            more = [
                *map(finding_text, outcome.findings[:1]),
                outcome_grid(outcome),
                row(*issue, log_button(outcome), None),
            ]
            lines = [f"{outcome_headline(outcome)}.", *outcome.notices]
            status = "skipped" if self.result.verdict == "cannot be tested here" else outcome.status
            cards.append(result_card(status, str(self.result), lines, *more))
        report = subject.report
        runs = (
            {"original run": report.original, "run with debug logs": report.rerun}
            if report
            else {"run": subject.expected}
        )
        cards += finding_cards(report.findings[:1] if report else [])
        if subject.expected:
            logs = [log_button(outcome, f"Log of the {name}") for name, outcome in runs.items() if outcome]
            title = f"{'In the report' if report else 'Originally'}: {outcome_headline(subject.expected).lower()}"
            cards.append(card(title, outcome_grid(subject.expected), row(*logs, None)))
        if report:
            cards += finding_cards(report.findings[1:_SHOWN_FINDINGS])
            cards += [_versions_card(self.differences)] if self.differences else []
            if report.matrix:
                cards.append(
                    card("The report's matrix", text_box("The report's matrix", matrix_as_markdown(report.matrix), 140))
                )
        self.show_results(*cards)


def _versions_card(rows: list[Difference]) -> QFrame:
    def table(shown: list[Difference]) -> QFrame:
        lines = (("wrong" if r.differs else None, (r.name, r.theirs or "–", r.ours or "–")) for r in shown)
        grid = grid_of(("", "In the report", "On this computer"), lines)
        grid.setColumnStretch(2, 1)
        return frame(column(grid))

    differing = [each for each in rows if each.matters]
    few, everything = table(differing), table(rows)
    show_all = QCheckBox(f"Show all {len(rows)} rows")
    show_all.toggled.connect(everything.setVisible)
    show_all.toggled.connect(lambda on: few.setVisible(bool(differing) and not on))
    title = f"Versions: {len(differing)} differ" if differing else "Versions: no differences that matter"
    made = card(title, few, everything, show_all)
    everything.hide()
    few.setVisible(bool(differing))
    return made
