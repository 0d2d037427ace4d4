"""The card that all lists in the Models view use for one entry."""

from PySide6.QtWidgets import QFrame, QWidget

from ui.desktop.widgets import Icon, Label, column, frame, row


def card(icon: Icon, title: str, facts: list[str | None], *controls: QWidget) -> QFrame:
    """Return a card with an icon, a title above a line of facts, and controls at the right. Empty facts are skipped."""
    details = Label(" · ".join(filter(None, facts)), "small", wrap=True)
    return frame(
        row(icon, column(Label(title, "strong", wrap=True), details, spacing=2), *controls, spacing=12, margins=12),
        "card",
    )
