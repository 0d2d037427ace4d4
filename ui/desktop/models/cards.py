"""The card that all lists in the Models view use for one entry, and the words that several of them show."""

from collections.abc import Sequence

from PySide6.QtWidgets import QFrame, QWidget

from engine.base import format_bytes
from ui.desktop.widgets import Icon, Label, column, frame, row, set_tooltip

_ABILITIES = {
    "tools": ("Tools", "It can ask for a tool to be run."),
    "vision": ("Vision", "It can answer questions about images."),
    "thinking": ("Thinking", "It can reason before it answers."),
    "embeddings": ("Embeddings", "It was trained to compare texts, and not to chat."),
}
_VERDICTS = {True: ("Fits", "ok"), False: ("Too large", "warning"), None: ("Unknown", "muted")}


def card(icon: Icon, title: str, facts: list[str | None], *controls: QWidget, abilities: Sequence[str] = ()) -> QFrame:
    """Return a card with an icon, a title above a line of facts, and controls at the right. Empty facts are skipped."""
    text = column(
        Label(title, "strong", wrap=True), Label(" · ".join(filter(None, facts)), "small", wrap=True), spacing=2
    )
    if abilities:
        text.addLayout(row(*map(_tag, abilities), None, spacing=4, margins=(0, 3, 0, 0)))
    return frame(row(icon, text, *controls, spacing=12, margins=12), "card")


def verdict(fits: bool | None) -> Label:
    return Label(*_VERDICTS[fits])


def sizes(download_bytes: int, needs_bytes: int | None) -> str:
    memory = f", about {format_bytes(needs_bytes)} in memory" if needs_bytes else ""
    return f"{format_bytes(download_bytes)} to download{memory}"


def _tag(ability: str) -> Label:
    name, meaning = _ABILITIES[ability]
    set_tooltip(tag := Label(name, "tag"), meaning)
    return tag
