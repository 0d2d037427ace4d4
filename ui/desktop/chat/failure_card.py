"""A failure, in the transcript: what happened, at which stage, and what to do about it."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QGridLayout

from engine.case import Outcome
from engine.diagnostics import wording
from ui.desktop.diagnostics.findings import finding_text
from ui.desktop.widgets import Button, Icon, Label, column, row

_MOST_CHARACTERS = 700


class FailureCard(QFrame):
    def __init__(self, outcome: Outcome, buttons: list[Button]) -> None:
        super().__init__()
        self.setProperty("role", "failure")
        self.outcome, self.buttons = outcome, buttons
        facts = QGridLayout()
        facts.setHorizontalSpacing(14)
        facts.setVerticalSpacing(3)
        for index, (name, value) in enumerate(wording.facts(outcome).items()):
            shown = value if len(value) <= _MOST_CHARACTERS else f"{value[:_MOST_CHARACTERS]}…"
            facts.addWidget(Label(name, "small"), index, 0, Qt.AlignmentFlag.AlignTop)
            facts.addWidget(Label(shown, "small", wrap=True), index, 1)
        title = row(Icon("alert-circle-outline", "danger", 20), Label(wording.headline(outcome), "danger", wrap=True))
        unknown = column(Label("The cause is unknown. A report gathers what is needed to find it.", wrap=True))
        cause = finding_text(outcome.findings[0]) if outcome.findings else unknown
        notices = [Label(notice, "muted", wrap=True) for notice in outcome.notices if outcome.stage == "idle"]
        self.setLayout(column(title, cause, facts, *notices, row(*buttons, None), spacing=10, margins=14))
