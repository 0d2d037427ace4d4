"""Turn a model's Markdown into the HTML that Qt shows. Its own HTML stays text, and nothing is ever loaded."""

import functools
import html
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.util import ClassNotFound

WEB_LINK = re.compile(r"https?://", re.IGNORECASE)
_PLAIN = r"[^\s\x00-\x1f\x7f\\`*_~\[\]<>|#&]"  # a character that is never markup
_PLAIN_WORDS = re.compile(rf"(?: ?{_PLAIN})*")
_PLAIN_ENDING = re.compile(rf"[^\W\d_](?: ?{_PLAIN})*\Z")
_UNSETTLED = re.compile(r"[&<\\|]|\]\(|```|~~~")
_BREAK_AFTER_BLOCK = re.compile(r"(</(?:p|li|[uo]l|h\d|blockquote)>)\n")  # Qt would show it as a space
_NO_LEXER = TextLexer(stripnl=False)
_loader = ThreadPoolExecutor(1, "lexers")


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


@dataclass
class Rendered:
    code_style: str
    joins: tuple[bool, bool]  # whether a code block goes on from the page before, and onto the next
    html: str = ""
    code: list[CodeBlock] = field(default_factory=list)
    lacks_colours: bool = False  # of a language whose lexer is still loading


def render(source: str, code_style: str, joins: tuple[bool, bool] = (False, False)) -> Rendered:
    """Code blocks become the only tables without a border, in the order of `code`."""
    rendered = Rendered(code_style, joins)
    rendered.html = _BREAK_AFTER_BLOCK.sub(r"\1", _parser().render(source, {"rendered": rendered}))
    return rendered


def warm_up(code_style: str) -> None:
    """Do the work that would otherwise hold up the first reply. Its parser is its own, so any thread may call it."""
    _new_parser().render("*a* [b](http://c)")
    _formatter(code_style)


def parse_blocks(source: str) -> list[Token]:
    return _block_parser().parse(source)


def plain_addition(before: str, after: str) -> str | None:
    """The words that `after` adds to a line of prose, if they can be shown as they are. Most tokens are such."""
    shown = before.rstrip(" ")
    added, line = after[len(shown) :].rstrip(" "), shown[shown.rfind("\n") + 1 :]
    return added if after.startswith(before) and _PLAIN_WORDS.fullmatch(added) and _is_prose(line) else None


def _is_prose(line: str) -> bool:
    """It ends in a plain word, and holds nothing that later plain text could complete or break."""
    return bool(_PLAIN_ENDING.search(line[-12:])) and not _UNSETTLED.search(line)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(WEB_LINK.match(url))


@functools.cache
def _parser() -> MarkdownIt:
    parser = _new_parser()
    for name, rule in ("fence", _code), ("code_block", _code), ("image", _image), ("table_open", _table):
        parser.add_render_rule(name, rule)
    return parser


@functools.cache
def _block_parser() -> MarkdownIt:
    return _new_parser().disable(["inline", "text_join"])


def _new_parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    return parser.disable("reference")  # a definition on one page could not reach a link on another


def _code(_: Any, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Rendered]) -> str:
    token, rendered = tokens[index], env["rendered"]
    block = CodeBlock(next(iter(token.info.split()), "")[:24], token.content.removesuffix("\n"))
    rendered.code.append(block)
    lexer = lexer_for(block.language)
    rendered.lacks_colours |= not lexer.done()
    body = _highlight(block.text, lexer.result() if lexer.done() else _NO_LEXER, rendered.code_style)
    above, below = rendered.joins
    kind = "code" + " above" * (above and index == 0) + " below" * (below and index == len(tokens) - 1)
    if kind.endswith("below") and block.text.endswith("\n"):
        body += "\n "  # Qt would drop an empty last line
    cell = f'<td class="{kind}"><pre>{body}</pre></td>'
    return f'<table class="{kind}" width="100%" border="0" cellspacing="0"><tr>{cell}</tr></table>'


def _image(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    return f'<a href="{html.escape(str(token.attrs["src"]))}">[image: {html.escape(token.content)}]</a>'


def _table(*_: Any) -> str:
    return '<table class="data" border="1" cellspacing="0" cellpadding="6">'


@functools.lru_cache(maxsize=16)
def _highlight(text: str, lexer: Lexer, style: str) -> str:
    """A space joins the token before it, which halves the spans that Qt has to lay out."""
    tokens: list[tuple[Any, str]] = []
    for kind, value in lexer.get_tokens(text):
        tokens.append((tokens[-1][0] if tokens and value.isspace() else kind, value))
    return pygments.format(tokens, _formatter(style)).removesuffix("\n") or " "


@functools.lru_cache(maxsize=256)
def lexer_for(language: str) -> Future[Lexer]:
    """Compiling a lexer can take a tenth of a second, which the window must not wait for."""
    return _loader.submit(_load_lexer, language)


def _load_lexer(language: str) -> Lexer:
    try:
        lexer: Lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        lexer = _NO_LEXER
    return lexer


@functools.cache
def _formatter(style: str) -> "HtmlFormatter[str]":
    return HtmlFormatter(style=style, nowrap=True, noclasses=True)
