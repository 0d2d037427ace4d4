"""Show findings: what is wrong, why, and what helps."""

from collections.abc import Iterable

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QFrame, QVBoxLayout

from engine.case import Finding
from ui.desktop.widgets import Button, Label, column, frame, row, set_tooltip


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
