"""Show findings: what is wrong, why, what helps, and the facts of the run."""

from collections.abc import Iterable, Mapping

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFrame, QGridLayout, QVBoxLayout

from engine.case import Finding
from ui.desktop.widgets import Button, Label, column, frame, row, set_tooltip

_SHOWN_CHARACTERS = 700


def shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


def facts_grid(facts: Mapping[str, str | None]) -> QGridLayout:
    """Empty ones are left out."""
    grid = QGridLayout()
    grid.setHorizontalSpacing(14)
    grid.setVerticalSpacing(3)
    for line, (name, value) in enumerate((name, value) for name, value in facts.items() if value):
        grid.addWidget(Label(name, "small"), line, 0, Qt.AlignmentFlag.AlignTop)
        grid.addWidget(Label(shortened(value), "small", wrap=True), line, 1)
    return grid


def finding_text(finding: Finding) -> QVBoxLayout:
    return column(
        Label(finding.title, "strong", wrap=True),
        Label(f"{finding.cause} {finding.evidence}".strip(), wrap=True),
        Label(f"What helps: {finding.fix}", wrap=True),
        spacing=4,
    )


def finding_cards(findings: Iterable[Finding]) -> list[QFrame]:
    return [_card(finding) for finding in findings]


def _card(finding: Finding) -> QFrame:
    footer = row(Label(" · ".join(filter(None, (finding.id, finding.affects))), "small", wrap=True))
    if finding.link:
        link = Button("Source", lambda: QDesktopServices.openUrl(QUrl(finding.link)), "open-in-new", "flat")
        set_tooltip(link, finding.link)
        footer.addWidget(link)
    return frame(column(finding_text(finding), footer, spacing=4, margins=(14, 12, 14, 8)), "card")
