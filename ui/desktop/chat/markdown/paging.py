"""Split a long message into pages, each of which is shown by a widget of its own.

Drawing a page takes a bounded time, whatever the text is. While a reply streams, only its last page is drawn again, so
a late token costs no more than an early one. Where a page ends depends only on the text that would fill it, so the
pages are the same whether the text arrived token by token or all at once.
"""

import bisect
import re
from dataclasses import dataclass, replace

from markdown_it.token import Token

from ui.desktop.chat.markdown import blocks
from ui.desktop.chat.markdown.code import language_of

# A text's weight estimates the time to draw it: 1 for each character, and more for each of these.
PAGE_WEIGHT = 4500
_WEIGHTS = {"\n": 60, "\n\n": -60, "|": 20, "```": 100, "`": 4, "*": 2, "$": 8, "\\(": 16, "://": 16, "<br": 30}
_SPAN_OR_SPACE = re.compile(
    r"`[^`]+`|\*\*.+?\*\*|\*\S[^*]*\*|\\\(.+?\\\)|\\\[.+?\\\]|\$\$.+?\$\$|\$\S[^$]*\$|\[[^]]*\]\(|( )"
)
_PREFIX = re.compile(r"(?:[ \t]*>)*[ \t]*(?:(?:[-+*]|\d+[.)])[ \t]+)?")  # the markers of quotes and of a list item
_NO_MARKER = re.compile(r"[^\W\d_]|\*\*?\w|`\w|[$\\\[(]|\d+(?![\d.)])")
_WORD_JOINER = "\u2060"  # an invisible character, after which the rest of a line cannot be taken for a marker


@dataclass(frozen=True)
class Joint:
    """How a page continues the one before it."""

    lead: str = ""  # Markdown that reopens what was split: the list items around it, a table's header or a code fence
    in_code: bool = False
    in_paragraph: bool = False
    in_line: bool = False


def next_cut(text: str, start: int, joint: Joint, *, is_typed: bool = False) -> tuple[int, Joint] | None:
    """Return where the page that begins at `start` ends and how the next one continues, or None if it is the last.

    The cut is between two blocks if it can be, or else between two lines. Only a very long line is split.
    """
    source = joint.lead + text[start : start + PAGE_WEIGHT]
    full = bisect.bisect_left(range(len(source)), PAGE_WEIGHT, key=lambda end: _weight(source, end))
    if full == len(source) < PAGE_WEIGHT:
        return None
    page = _Page(source[: max(full, len(joint.lead) + 2)], len(joint.lead), is_typed)
    at, following = page.between_blocks() or page.between_lines() or page.inside_a_line()
    if _weight(following.lead, len(following.lead)) > PAGE_WEIGHT // 2:  # such as a header that would fill each page
        following = Joint()
    return start + at - len(joint.lead), following


def _weight(source: str, end: int) -> int:
    return end + sum(weight * source.count(part, 0, end) for part, weight in _WEIGHTS.items())


class _Page:
    """Finds the places where the Markdown that fills a page can be cut."""

    def __init__(self, source: str, lead: int, is_typed: bool) -> None:
        self._source, self._is_typed = source.removesuffix("\r"), is_typed
        self._earliest = lead + (len(source) - lead) // 4  # an earlier cut would leave the page nearly empty
        self._starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self._source))]
        self._blocks = [token for token in blocks.parse(self._source, is_typed=is_typed) if token.map]
        # The last line is left out, because what it is may depend on its end.
        self._lines = [line for line, at in enumerate(self._starts[:-1]) if at > self._earliest][::-1]

    def between_blocks(self) -> tuple[int, Joint] | None:
        """Return the last cut before a top-level block that follows a blank line. It does not change the rendering."""
        firsts = {_span(token).start for token in self._blocks if token.level == 0}
        line = next((line for line in self._lines if line in firsts and not self._line(line - 1).strip()), None)
        return None if line is None else (self._starts[line], Joint())

    def between_lines(self) -> tuple[int, Joint] | None:
        """Return the best cut at the start of a line: outside as many blocks as possible, and then as late."""

        def harm(line: int) -> tuple[bool, int, bool]:
            split = self._split_at(line)
            inner = split[-1] if split else None
            # A table needs its header and a row, and a code block a line on each side of the cut.
            at_edge = (
                inner and inner.tag in ("table", "code") and not _span(inner).start + 2 < line < _span(inner).stop - 1
            )
            # Highlighting starts afresh on each page, which does least harm after a blank line.
            starts_afresh = not self._line(line - 1).strip() and self._line(line)[:1].strip()
            return bool(at_edge), len(split), not starts_afresh

        if not self._lines:
            return (self._starts[-1], self._joint(len(self._starts) - 1)) if self._starts[-1] > self._earliest else None
        line = min(self._lines, key=harm)
        return self._starts[line], self._joint(line)

    def inside_a_line(self) -> tuple[int, Joint]:
        """Return a cut in the last line, at a space outside any markup if there is one."""
        line, source = len(self._starts) - 1, self._source
        spaces = [match.end() for match in _SPAN_OR_SPACE.finditer(source, self._starts[line]) if match[1]]
        # Markup that is still open at the end of the page may close on the next, so the cut comes before it.
        late = [at for at in spaces if self._earliest < at < len(source) * 9 // 10]
        at = next((at for at in reversed(late) if source[at].isalpha()), late[-1] if late else len(source))
        joint = self._joint(line, in_line=True)
        is_safe = joint.in_code or self._is_typed or _NO_MARKER.match(source, at)
        return at, joint if is_safe else replace(joint, lead=joint.lead + _WORD_JOINER)

    def _split_at(self, line: int, *, in_line: bool = False) -> list[Token]:
        """Return the blocks that a cut in this line, or before it, would split. The outermost comes first."""
        split = (token for token in self._blocks if line in _span(token) and (in_line or line > _span(token).start))
        return [token for token in split if token.type != "inline"]

    def _joint(self, line: int, *, in_line: bool = False) -> Joint:
        lead, in_code, split = "", False, self._split_at(line, in_line=in_line)
        for token in split:
            first = _span(token).start
            if token.type == "list_item_open":  # a heading ends with its line, and is not shown in a lead
                lead += f"{self._prefix(first)}## -\n"
            elif token.type == "fence" and line > first:
                lead, in_code = f"{lead}{self._indent(first)}{token.markup}{language_of(token.info)}\n", True
            elif token.type == "table_open" and line > first + 1 and not in_line:
                lead += self._line(first) + self._line(first + 1)
        in_paragraph = any(token.type == "paragraph_open" for token in split)
        if in_line and not self._is_typed:
            lead += self._indent(_span(split[-1]).start if in_code else line)
        return Joint(lead, in_code, in_paragraph, in_line)

    def _prefix(self, line: int) -> str:
        match = _PREFIX.match(self._line(line))
        return match[0] if match else ""

    def _indent(self, line: int) -> str:
        """Return what a new line needs in front, to be in the same quotes and list items as this one."""
        return re.sub(r"[^>\s]", " ", self._prefix(line))

    def _line(self, line: int) -> str:
        return self._source[self._starts[line] : self._starts[line + 1] if line + 1 < len(self._starts) else None]


def _span(token: Token) -> range:
    """Return the numbers of a block's lines."""
    return range(*token.map) if token.map else range(0)
