"""The look that the lists of the Models view share."""

from PySide6.QtWidgets import QFrame, QWidget

from ui.desktop.widgets import Icon, Label, column, frame, row


def card(icon: Icon, title: str, facts: list[str | None], *controls: QWidget) -> QFrame:
    details = Label(" · ".join(filter(None, facts)), "small", wrap=True)
    return frame(
        row(icon, column(Label(title, "strong", wrap=True), details, spacing=2), *controls, spacing=12, margins=12),
        "card",
    )
