"""Put text into Markdown so that it stays text."""

import re


def code_span(value: object) -> str:
    text = " ".join(str(value).split()) or "-"
    ticks = _backticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def table_cell(value: object) -> str:
    return code_span(value).replace("|", "\\|")


def markdown_table(header: list[str], rows: list[list[str]], *, aligned: bool = False) -> str:
    """Lay out cells that are Markdown already as a table. If it is `aligned`, its columns line up in a terminal too."""
    from tabulate import tabulate  # slow to import, and the window starts without it

    return tabulate(rows, header, tablefmt="github", disable_numparse=True, stralign="left" if aligned else None)


def fenced(text: str, language: str = "") -> str:
    """A code block that nothing in `text` can close."""
    ticks = _backticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max(at_least, *(len(run) + 1 for run in re.findall("`+", text)), 0)
