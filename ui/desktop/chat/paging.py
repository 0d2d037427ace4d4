"""Split a long reply into pages, each of which is shown by a widget of its own.

While a reply streams, only its last page is drawn again, so a late token costs no more than an early one. Where a page
ends depends only on the text before that point and a little after it. The pages are therefore the same whether the text
arrived token by token or all at once.
"""

import bisect
import re
from dataclasses import dataclass

from markdown_it.token import Token

from ui.desktop.chat import markdown

# A text's weight estimates the time to draw it: 1 for each character, plus more for each line and each table cell.
# A page ends at the first gap between blocks after PAGE_WEIGHT. If there is none by LONGEST_WEIGHT, it ends earlier.
PAGE_WEIGHT, LONGEST_WEIGHT = 4000, 5000
_LINE_WEIGHT, _CELL_WEIGHT = 60, 20


@dataclass(frozen=True)
class Cut:
    """The place where a page ends, as an index into its Markdown."""

    at: int
    lead: str = ""  # what the next page must repeat to continue a split block: a table's header, or a code fence
    in_code: bool = False


def next_cut(source: str) -> Cut | None:
    """Return where the first page of `source` ends, or None if it is not yet time to end it.

    The cut is between two blocks, where it does not change the rendering. A block is split only if it is too long for a
    page by itself.
    """
    full, overfull = _reach(source, PAGE_WEIGHT), _reach(source, LONGEST_WEIGHT)
    if len(source) <= full:
        return None
    near = _Lines(source[:overfull])
    gaps = near.between_blocks()
    if late := [at for at in gaps if at >= full]:
        return Cut(late[0])
    if len(source) <= overfull:
        return None
    if cut := Cut(gaps[-1]) if gaps else near.inside_a_block() or near.inside_a_line():
        return cut
    return next(map(Cut, _Lines(source).between_blocks()), None)


def _reach(source: str, weight: int) -> int:
    """Return how many characters from the start of `source` it takes to reach this weight."""

    def weight_of(end: int) -> int:
        lines = source.count("\n", 0, end) - source.count("\n\n", 0, end)
        return end + _LINE_WEIGHT * lines + _CELL_WEIGHT * source.count("|", 0, end)

    return bisect.bisect_left(range(weight), weight, key=weight_of)


class _Lines:
    """Parses the complete lines of some Markdown, and finds the places where it can be cut."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", source))]
        # A half-written line may yet turn out to continue the block before it.
        self._tokens = markdown.parse_blocks(source[: self._starts[-1]])

    def between_blocks(self) -> list[int]:
        """Return the index at which each top-level block starts, if a blank line separates it from the one before."""
        lines = [token.map[0] for token in self._tokens if token.level == 0 and token.map][1:]
        return [self._starts[line] for line in lines if not self._text(line - 1, line).strip()]

    def inside_a_block(self) -> Cut | None:
        """Return the latest cut between a list's items, a table's rows, or the lines of code or of a paragraph."""
        cut, head, earlier = None, "", 0  # `earlier` counts the items or rows so far in the current block
        for token in self._tokens:
            if not token.map:
                continue
            first = token.map[0]
            if token.level == 0:
                head, earlier = self._text(first, first + 2) if token.type == "table_open" else "", 0
                is_first = token is self._tokens[0]
                cut = self._in_lines(token, *token.map) or (cut if is_first else Cut(self._starts[first]))
            elif (token.level, token.type) == (1, "list_item_open") or (head and token.type == "tr_open"):
                if earlier > bool(head):
                    cut = Cut(self._starts[first], head)
                earlier += 1
        return cut

    def inside_a_line(self) -> Cut | None:
        """Return a cut in the middle of a paragraph's line. A model that is stuck in a loop may never end the line."""
        if [token.type for token in markdown.parse_blocks(self._source)[-1:]] != ["paragraph_close"]:
            return None
        return Cut(self._source.rfind(" ", len(self._source) // 2) + 1 or len(self._source))

    def _in_lines(self, token: Token, first: int, end: int) -> Cut | None:
        lines = range(end - 2, (first + end) // 2 + 1, -1)
        if not lines or token.type not in ("fence", "paragraph_open"):
            return None
        if token.type == "paragraph_open":
            return Cut(self._starts[lines[0]])
        # Highlighting starts afresh on each page, which does least harm after a blank line.
        line = next((line for line in lines if re.match(r"\r?\n\S", self._text(line - 1, line + 1))), lines[0])
        return Cut(self._starts[line], self._text(first, first + 1), in_code=True)

    def _text(self, first: int, end: int) -> str:
        return self._source[self._starts[first] : self._starts[min(end, len(self._starts) - 1)]]
