"""The rules that split a text into blocks. Most are markdown-it's own, applied only where they are clearly meant."""

import functools
import re
from collections.abc import Callable

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from ui.desktop.chat.markdown import inline
from ui.desktop.chat.markdown.tables import line_of, table

Rule = Callable[[StateBlock, int, int, bool], bool]

_DEEPEST_LEVEL = 16  # eight lists, one inside the other. Deeper markers stay as text, which needs some width too
_ITEM = re.compile(r"(?:\d+[.)]|([-+*])(?![ \t]+\1(?:\s|$)))[ \t]+\S")
_HEADING = re.compile(r"#[ \t]+[^\sa-z#]|#{2,6}[ \t]+[^\s#]")  # "# of items" and "# install it" are no headings
_QUOTE = re.compile(r">[ \t]+(?:[^\s\d]|\d+[.)] )")  # "> 5" is a comparison
_QUOTE_GOES_ON = re.compile(r"(?!>)|>>?(?:\s|$)")
_FENCE = re.compile(r"```|~~~~?\w*\s*$")
_DISPLAY_DELIMITERS = {"\\[": "\\]", "$$": "$$"}


def parse(source: str, *, is_typed: bool) -> list[Token]:
    """Return the tokens of the paragraphs, lists and other blocks, without parsing the markup inside them.

    In a message that the user has typed, only fenced code is markup.
    """
    return parser(is_typed).parse(source)


@functools.cache
def parser(is_typed: bool) -> MarkdownIt:
    made = MarkdownIt("commonmark", {"maxNesting": 2 * _DEEPEST_LEVEL})
    made.core.ruler.enableOnly(["normalize", "block"])
    rules = made.block.ruler
    interrupts = ["paragraph", "blockquote", "list"]
    rules.at("fence", _only_if(_is_fence, rules_block.fence), {"alt": interrupts})
    if is_typed:
        rules.at("paragraph", _typed_lines)
        rules.enableOnly(["fence", "paragraph"])
    else:
        rules.at("table", table, {"alt": ["paragraph"]})
        rules.at("blockquote", _only_if(_is_quote, _quote), {"alt": interrupts})
        rules.at("hr", _only_if(_is_rule, rules_block.hr), {"alt": interrupts})
        rules.at("list", _only_if(_is_item, rules_block.list_block), {"alt": ["paragraph", "blockquote"]})
        rules.at("heading", _only_if(_is_heading, _heading), {"alt": ["paragraph", "blockquote"]})
        rules.at("lheading", _only_if(_is_underlined, rules_block.lheading))
        rules.before("lheading", "formula", _display_formula, {"alt": ["paragraph"]})
        rules.enable("table")
        rules.disable(["reference", "html_block"])
        inline.install(made)
    for ruler in made.core.ruler, rules, made.inline.ruler, made.inline.ruler2:
        ruler.getRules("")  # compiles the rules, so that any thread may then use the parser
    return made


def _only_if(is_meant: Callable[[StateBlock, int], bool], rule: Rule) -> Rule:
    return lambda state, line, end, silent: is_meant(state, line) and rule(state, line, end, silent)


def _follows_marker(state: StateBlock, line: int) -> bool:
    """Return whether the block would start on the line of a list item's marker, as in "- > 5"."""
    return bool(state.src[state.bMarks[line] : state.bMarks[line] + state.tShift[line]].strip())


def _may_nest(state: StateBlock, line: int) -> bool:
    return state.level < _DEEPEST_LEVEL and not _follows_marker(state, line)


def _is_fence(state: StateBlock, line: int) -> bool:
    return bool(_FENCE.match(line_of(state, line)))


def _is_quote(state: StateBlock, line: int) -> bool:
    return bool(_QUOTE.match(line_of(state, line))) and _may_nest(state, line)


def _is_heading(state: StateBlock, line: int) -> bool:
    text = line_of(state, line)
    return bool(_HEADING.match(text)) and (text.startswith("##") or not _follows_marker(state, line))


def _is_underlined(state: StateBlock, line: int) -> bool:
    return line + 1 < state.lineMax and bool(re.fullmatch(r"={4,}\s*", line_of(state, line + 1)))


def _is_rule(state: StateBlock, line: int) -> bool:
    """Return whether a line is a horizontal rule. Stars and underscores are one only between two paragraphs."""
    text = line_of(state, line).rstrip()
    if text in ("***", "___", "* * *", "- - -"):
        return (line == 0 or state.isEmpty(line - 1)) and line + 1 < state.lineMax and state.isEmpty(line + 1)
    return text.startswith("---") and not _follows_marker(state, line)


def _is_item(state: StateBlock, line: int) -> bool:
    """Return whether a line starts a list. In a sum or a diff, + and - are signs."""
    text = line_of(state, line)
    if not _ITEM.match(text) or not _may_nest(state, line):
        return False
    if text[0] == "+":
        return state.listIndent >= 0 and state.sCount[line] > state.listIndent
    after = line
    while after < state.lineMax and state.sCount[after] == state.sCount[line] and line_of(state, after)[:2] == "- ":
        after += 1
    is_beside = line < after < state.lineMax and state.sCount[after] == state.sCount[line]
    return not (is_beside and line_of(state, after).startswith("+ "))


def _quote(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Read a quote. It ends before a line such as ">>> x" or ">= 5", whose first character belongs to its text."""
    if not silent:
        end = next((at for at in range(line, end) if not _QUOTE_GOES_ON.match(line_of(state, at))), end)
    return rules_block.blockquote(state, line, end, silent)


def _heading(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    if not rules_block.heading(state, line, end, silent):
        return False
    if not silent:  # markdown-it takes any # at the end of the line for markup
        marker, text = line_of(state, line).rstrip().split(maxsplit=1)
        state.tokens[-2].content = text if marker == "#" else text.removesuffix(f" {marker}")
    return True


def _display_formula(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Make one paragraph of a display formula's lines, so that a line such as "- x" or "=" starts no other block."""
    text = line_of(state, line).rstrip()
    for opener, closer in _DISPLAY_DELIMITERS.items():
        starts = text.startswith(opener)
        if not starts and not (text.endswith(opener) and text.count(opener) == 1):
            continue
        rest = (line_of(state, at).strip() if at > line else text[2:] if starts else "" for at in range(line, end))
        found = next(((at, each) for at, each in enumerate(rest, line) if closer in each or "```" in each), None)
        if found and closer in found[1] and (found[1].rstrip(".,").endswith(closer) if starts else found[1] == closer):
            after = found[0] + 1
        elif text == opener:  # it is still being written
            after = next((at for at in range(line, end) if state.isEmpty(at) or _is_fence(state, at)), end)
        else:
            continue
        if not silent:
            _push_paragraph(state, line, after, state.getLines(line, after, state.sCount[line], False).strip())
        return True
    return False


def _typed_lines(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Make one paragraph of all lines up to the next fenced block, with their blank lines and indentation."""
    fences = (at for at in range(line + 1, end) if _is_fence(state, at) and rules_block.fence(state, at, end, True))
    after = next(fences, end)
    text = state.getLines(line, after, 0, False)
    _push_paragraph(state, line, after, text.rstrip("\n") if after < end else text)
    return True


def _push_paragraph(state: StateBlock, line: int, after: int, text: str) -> None:
    state.push("paragraph_open", "p", 1).map = [line, after]
    state.push("inline", "", 0).content = text
    state.push("paragraph_close", "p", -1)
    state.line = after
