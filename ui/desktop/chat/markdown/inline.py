"""The rules for markup inside a line: emphasis, links, formulas and line breaks.

Backslashes, entities such as &amp;, images and footnotes have no rule, so they stay as they were written.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline.state_inline import Delimiter, StateInline

from ui.desktop.chat.markdown.formulas import formula_at

WEB_LINK = re.compile(r"https?://", re.IGNORECASE)

# Chinese, Japanese, Korean and Thai with their punctuation, where no space need stand between a word and its markup.
_CJK_MARKS = "\u3000-\u303f\uff01-\uff0f\uff1a-\uff20"
_UNSPACED = re.compile(f"[{_CJK_MARKS}\u0e00-\u0e7f\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f]")
_BEFORE_OPENER = re.compile(
    rf"(?:^|[\s(\[\"'“\u2018„«¿¡—–…→>*_~{_CJK_MARKS}\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]|[*`]/|\w-)\Z"
)
_NOT_OPENING = {  # what follows a marker of this length in a glob, a call or a regular expression
    1: re.compile(r"[\s,;:)\]}/?=|+>^-]|\.(?!\.\.)|\\(?!\()|['\"]\W|_|\Z"),
    2: re.compile(r"[\s,;)\]}]|/(?:\S*/)?\*|['\"][\s,.)]|\Z"),
}
_NOT_CLOSING = {1: re.compile(r"[^\W_]|[(\[{=+\\$]|\.\w|-\d|/(?![*_])|_\w"), 2: re.compile(r"[^\W_]|-\d|/\*(?!\*\w)")}
_BOLD_START_OF_WORD = re.compile(r"(?:\*\*[^\W\d_]+|[^\W\d_][:.!?])\Z")  # **A**pplication, or **Note:**text
_UNDERSCORED = re.compile(r"_[^\W_][^_\n]*(?<!\s)_(?![^\W_]|_)|__[^\W_][^_\n ]* [^_\n]*(?<!\s)__(?!\w)")
_MARKER_RUN = re.compile(r"\*+|_+|~+")

_ADDRESS_CHARACTER = rf"[^\s<>\"`()\[\]\\|“”\u2018’«»{_CJK_MARKS}]"
_ADDRESS = rf"(?:{_ADDRESS_CHARACTER}|\({_ADDRESS_CHARACTER}*\))+"
_LINK = re.compile(
    rf"""(?<![!\\])\[(?!\s*\])(?P<label>(?:[^\[\]\n]|\[[^\[\]\n]*\])+)\]
         \((?P<address>https?://{_ADDRESS})(?P<title>\ +"[^"\n]*")?\)""",
    re.VERBOSE | re.IGNORECASE,
)
_BARE_ADDRESS = re.compile(rf"(?<![0-9a-z@./])(?:https?://|www\.(?=[\w-]+\.\w))(?=\w){_ADDRESS}", re.IGNORECASE)
_ADDRESS_END = re.compile(r"\*\*|[\u2e80-\u9fff\uac00-\ud7af](?<=[0-9A-Za-z].)|[.,;:!?'*_~]*\Z")
_SPECIAL = re.compile(r"[\n\\`*_~\[$<]|https?://|www\.", re.IGNORECASE)
_CELL_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)


def install(parser: MarkdownIt) -> None:
    """Give a parser these rules, beside its own for code spans and for pairing the markers of emphasis."""
    rules = parser.inline.ruler
    rules.at("text", _text)
    rules.at("newline", _line_break)
    rules.at("escape", _backslash)
    rules.at("emphasis", _marker)
    rules.at("link", _link)
    rules.at("linkify", _bare_address)
    rules.before("escape", "formula", _formula)
    rules.enableOnly(["text", "newline", "formula", "escape", "backticks", "emphasis", "link", "linkify"])
    parser.inline.ruler2.enableOnly(["balance_pairs", "strikethrough", "emphasis", "fragments_join"])


# No rule here looks ahead with the others, so none is ever called in markdown-it's "silent" mode.


def _keep(state: StateInline, end: int) -> bool:
    """Take the source up to `end` as text, and return whether there was any."""
    start, state.pos = state.pos, end
    state.append_pending(state.src[start:end])
    return end > start


def _text(state: StateInline, silent: bool) -> bool:
    special = _SPECIAL.search(state.src, state.pos, state.posMax)
    return _keep(state, special.start() if special else state.posMax)


def _line_break(state: StateInline, silent: bool) -> bool:
    """Keep a line break and the indentation after it. A table's cell can only write one as <br>."""
    tag = _CELL_BREAK.match(state.src, state.pos) if state.env.get("in_cell") else None
    if not tag and state.src[state.pos] != "\n":
        return False
    state.push("hardbreak", "br", 0)
    state.pos = tag.end() if tag else state.pos + 1
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """Keep a backslash. A backtick or a second backslash after it starts no markup."""
    return state.src.startswith(("\\`", "\\\\"), state.pos, state.posMax) and _keep(state, state.pos + 2)


def _formula(state: StateInline, silent: bool) -> bool:
    if formula := formula_at(state.src, state.pos, state.posMax):
        state.push("formula", "", 0).meta["formula"] = formula
        state.pos += len(formula.source)
        return True
    is_unfinished = state.pos == 0 and state.src.startswith(("\\[\n", "$$\n"))
    return is_unfinished and _keep(state, state.posMax)


def _marker(state: StateInline, silent: bool) -> bool:
    """Read a run of *, _ or ~, and note whether it may open or close emphasis. Unpaired markers stay as text."""
    if not (run := _MARKER_RUN.match(state.src, state.pos, state.posMax)):
        return False
    marker, length = run[0][0], len(run[0])
    opens, closes = _opens(state.src, *run.span()), _closes(state.src, *run.span())
    if length > 3 or (marker == "~" and length != 2) or not (opens or closes):
        return _keep(state, run.end())
    for piece in ["~~"] if marker == "~" else run[0]:
        state.push("text", "", 0).content = piece
        state.delimiters.append(Delimiter(ord(marker), length, len(state.tokens) - 1, -1, opens, closes))
    state.pos = run.end()
    return True


def _opens(text: str, start: int, end: int) -> bool:
    """Return whether a run of markers is at the start of a word, and not part of a name, a glob or a product."""
    length, before = min(2, end - start), text[max(0, start - 2) : start]
    if _NOT_OPENING[length].match(text, end):
        return False
    if text[start] == "_":  # __init__ is a name, so double underscores are bold only around several words
        return bool(_BEFORE_OPENER.search(before) and (_UNDERSCORED.match(text, start) or text[end] == "*"))
    is_unspaced = length == 2 and before[-1:] != "\\" and _UNSPACED.search(before[-1:] + text[end])
    return bool(_BEFORE_OPENER.search(before) or is_unspaced or (length == 2 and before.endswith(":")))


def _closes(text: str, start: int, end: int) -> bool:
    """Return whether a run of markers is at the end of a word."""
    length, before, after = min(2, end - start), text[start - 1 : start], text[end : end + 1]
    if not before.strip() or (length == 1 and before in "\\/([{^=,"):
        return False
    if length == 2 and text[start] != "_":
        starts_word = after.isalpha() and _BOLD_START_OF_WORD.search(text, max(0, start - 30), start)
        if starts_word or _UNSPACED.search(before + after):
            return True
    return bool(_UNSPACED.match(after) and text[start] == "*") or not _NOT_CLOSING[length].match(text, end)


def _link(state: StateInline, silent: bool) -> bool:
    """Read [label](address). Its title, if it has one, follows the label."""
    if state.linkLevel or not (link := _LINK.match(state.src, state.pos, state.posMax)):
        return False
    state.push("link_open", "a", 1).attrs["href"] = link["address"]
    end = state.posMax
    state.pos, state.posMax = link.span("label")
    state.linkLevel += 1
    state.md.inline.tokenize(state)
    state.linkLevel -= 1
    state.push("link_close", "a", -1)
    state.append_pending(link["title"] or "")
    state.pos, state.posMax = link.end(), end
    return True


def _bare_address(state: StateInline, silent: bool) -> bool:
    if state.linkLevel or not (found := _BARE_ADDRESS.match(state.src, state.pos, state.posMax)):
        return False
    address = _ADDRESS_END.split(found[0], maxsplit=1)[0]
    state.push("link_open", "a", 1).attrs["href"] = address if WEB_LINK.match(address) else f"https://{address}"
    state.push("text", "", 0).content = address
    state.push("link_close", "a", -1)
    state.pos += len(address)
    return True
