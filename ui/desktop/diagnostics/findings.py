"""The widgets that show a Finding (a known cause and its fix) and the facts of a run. Several views share them."""

from collections.abc import Iterable, Mapping

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFrame, QGridLayout, QVBoxLayout

from engine.case import Finding
from ui.desktop.widgets import Button, Label, column, frame, row, set_tooltip

_SHOWN_CHARACTERS = 700


def shortened(text: str) -> str:
    """Cut a text that is too long for a label, such as a runtime's error, and end it with an ellipsis."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


def facts_grid(facts: Mapping[str, str | None]) -> QGridLayout:
    """Return a grid of names and values. A fact without a value is left out."""
    grid = QGridLayout()
    grid.setHorizontalSpacing(14)
    grid.setVerticalSpacing(3)
    for line, (name, value) in enumerate((name, value) for name, value in facts.items() if value):
        grid.addWidget(Label(name, "small"), line, 0, Qt.AlignmentFlag.AlignTop)
        grid.addWidget(Label(shortened(value), "small", wrap=True), line, 1)
    return grid


def finding_text(finding: Finding) -> QVBoxLayout:
    """Return a column with a finding's title, its cause and its fix."""
    return column(
        Label(finding.title, "strong", wrap=True),
        Label(f"{finding.cause} {finding.evidence}".strip(), wrap=True),
        Label(f"What helps: {finding.fix}", wrap=True),
        spacing=4,
    )


def finding_cards(findings: Iterable[Finding]) -> list[QFrame]:
    """Return a card for each finding, which also has its id, what it affects and a link to its source."""
    return [_card(finding) for finding in findings]


def _card(finding: Finding) -> QFrame:
    footer = row(Label(" · ".join(filter(None, (finding.id, finding.affects))), "small", wrap=True))
    if finding.link:
        link = Button("Source", lambda: QDesktopServices.openUrl(QUrl(finding.link)), "open-in-new", "flat")
        set_tooltip(link, finding.link)
        footer.addWidget(link)
    return frame(column(finding_text(finding), footer, spacing=4, margins=(14, 12, 14, 8)), "card")
