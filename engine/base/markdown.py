"""Quote text for Markdown, so that nothing in it is interpreted as markup."""

import re


def code_span(value: object) -> str:
    """Return the value as inline code on one line. An empty value becomes a dash."""
    text = " ".join(str(value).split()) or "-"
    ticks = _backticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def plain_line(text: str) -> str:
    """Return the text on one line, with its markup escaped, to follow something else such as a heading's mark."""
    return re.sub(r"[\\`*_~\[\]<>&#]", r"\\\g<0>", " ".join(text.split()))


def table_cell(value: object) -> str:
    """Return the value as inline code that is safe inside a table's cell."""
    return code_span(value).replace("|", "\\|")


def markdown_table(header: list[str], rows: list[list[str]], *, aligned: bool = False) -> str:
    """Lay out cells that are Markdown already as a table. If it is `aligned`, its columns line up in a terminal too."""
    from tabulate import tabulate  # slow to import, and the window starts without it

    return tabulate(rows, header, tablefmt="github", disable_numparse=True, stralign="left" if aligned else None)


def fenced(text: str, language: str = "") -> str:
    """Return `text` as a code block, with a fence long enough that nothing in the text can close it."""
    ticks = _backticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max(at_least, *(len(run) + 1 for run in re.findall("`+", text)), 0)
