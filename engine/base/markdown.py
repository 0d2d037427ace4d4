"""Put text into Markdown so that it stays text."""

import re


def code_span(value: object) -> str:
    text = " ".join(str(value).split()) or "-"
    ticks = _backticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def table_cell(value: object) -> str:
    return code_span(value).replace("|", "\\|")


def fenced(text: str, language: str = "") -> str:
    """A code block that nothing in `text` can close."""
    ticks = _backticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max(at_least, *(len(run) + 1 for run in re.findall("`+", text)), 0)
