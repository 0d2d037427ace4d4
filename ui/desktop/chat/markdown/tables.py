"""The rule for tables. Unlike markdown-it's own, it keeps surplus cells, and the bars in code and in formulas."""

import itertools
import re

from markdown_it.rules_block import StateBlock

from ui.desktop.chat.markdown.formulas import formula_at

_DIVIDER = re.compile(r"(?!- )\|?\s*:?-+:?\s*(?:\|\s*:?-+:?\s*)*\|?")
_PIECE = re.compile(r"(?P<code>(?<!`)(`+)(?!`).+?(?<!`)\2(?!`))|\\\||\||\$|\\[(\[]")
_BAR = re.compile(r"(?<!\\)\|")
_OTHER_BLOCK = re.compile(r"(?:[-*>]|#+|\d+[.)])\s+[^\s|]|```")
_ALIGNMENTS = {(True, True): "center", (False, True): "right"}  # by whether a divider starts and ends with a colon


def line_of(state: StateBlock, line: int) -> str:
    """Return a line without its indentation, and without the markers of the quotes and lists around it."""
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]


def table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    def is_row(line: int) -> bool:
        text = line_of(state, line) if line < end else ""
        return "|" in text and 0 <= state.sCount[line] - state.blkIndent < 4 and not _OTHER_BLOCK.match(text)

    if not is_row(first + 1) or not _DIVIDER.fullmatch(divider := line_of(state, first + 1).strip()):
        return False
    dividers = [each.strip() for each in divider.strip("|").split("|")]
    header = line_of(state, first)
    if not (is_row(first) or header.startswith("# ")) or len(_cells(header, len(dividers))) < len(dividers):
        return False
    if silent:
        return True
    state.line = next(line for line in itertools.count(first + 2) if not is_row(line))
    state.push("table_open", "table", 1).map = [first, state.line]
    for line in first, *range(first + 2, state.line):
        tag = "th" if line == first else "td"
        state.push("tr_open", "tr", 1).map = [line, line + 1]
        cells = _cells(line_of(state, line), len(dividers))
        for divider, cell in itertools.zip_longest(dividers, cells, fillvalue=""):
            state.push("cell_open", tag, 1).info = _ALIGNMENTS.get((divider[0] == ":", divider[-1] == ":"), "left")
            state.push("inline", "", 0).content = cell
            state.push("cell_close", tag, -1)
        state.push("tr_close", "tr", -1)
    state.push("table_close", "table", -1)
    return True


def _cells(row: str, columns: int) -> list[str]:
    """Split a row into at most `columns` cells. Whatever is left over stays in the last, with its bars."""
    row = row.strip().removeprefix("|")
    row = row if row.endswith("\\|") else row.removesuffix("|")
    bars, escapes = _bars_and_escapes(row)
    spaced = [at for at in bars if row[at - 1 : at] == " " == row[at + 1 : at + 2]]  # not the bar of P(A|B)
    every = [bar.start() for bar in _BAR.finditer(row)]  # in case two cells each hold a single backtick
    bars = next((each for each in (bars, spaced, every) if len(each) == columns - 1), bars[: columns - 1])
    return [
        "".join(row[at] for at in range(start + 1, end) if at not in escapes).strip()
        for start, end in itertools.pairwise([-1, *bars, len(row)])
    ]


def _bars_and_escapes(row: str) -> tuple[list[int], set[int]]:
    r"""Return where the bars outside code and formulas are, and the backslash of each \| outside formulas."""
    escapes: set[int] = set()
    bars, at = [], 0
    while piece := _PIECE.search(row, at):
        at = piece.end()
        if piece[0] == "|":
            bars.append(piece.start())
        elif formula := formula_at(row, piece.start(), len(row)):
            at = piece.start() + len(formula.source)
        else:
            escapes.update(piece.start() + escape.start() for escape in re.finditer(r"\\\|", piece[0]))
    return bars, escapes
