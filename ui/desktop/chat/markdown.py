"""Turn a model's Markdown into the HTML that Qt shows.

A reply is not trusted: any HTML in it is shown as text, images are never loaded, and only web links are kept.
"""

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
_UNSETTLED = re.compile(r"[&<\\|]|\]\(|```|~~~")  # markup whose meaning the following text can still change
_BREAK_AFTER_BLOCK = re.compile(r"(</(?:p|li|[uo]l|h\d|blockquote)>)\n")  # Qt would show this newline as a space
_NO_LEXER = TextLexer(stripnl=False)
_loader = ThreadPoolExecutor(1, "lexers")


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


@dataclass
class Rendered:
    """The result of rendering one page of a reply: its HTML, and the code blocks in it."""

    code_style: str
    joins: tuple[bool, bool]  # whether a code block continues from the previous page, and onto the next page
    html: str = ""
    code: list[CodeBlock] = field(default_factory=list)
    lacks_colours: bool = False  # a code block is not highlighted yet, because its lexer is still loading


def render(source: str, code_style: str, joins: tuple[bool, bool] = (False, False)) -> Rendered:
    """Render Markdown as HTML, with code highlighted in the Pygments style `code_style`.

    Each code block becomes a table without a border, and no other table lacks one. That is how MarkdownPage finds the
    code blocks in Qt's document, where they come in the same order as in `Rendered.code`.
    """
    rendered = Rendered(code_style, joins)
    rendered.html = _BREAK_AFTER_BLOCK.sub(r"\1", _parser().render(source, {"rendered": rendered}))
    return rendered


def warm_up(code_style: str) -> None:
    """Do the slow first-time work of parsing and highlighting now, so that it does not hold up the first reply.

    Any thread may call this, because it uses a parser of its own.
    """
    _new_parser().render("*a* [b](http://c)")
    _formatter(code_style)


def parse_blocks(source: str) -> list[Token]:
    """Return the tokens of the paragraphs, lists and other blocks, without parsing the markup inside them."""
    return _block_parser().parse(source)


def plain_addition(before: str, after: str) -> str | None:
    """Return the text that `after` adds to `before`, if it is only plain words at the end of a line of prose.

    Such words can be appended without rendering the Markdown again, and most of a reply's tokens are of this kind. For
    any other change, return None.
    """
    shown = before.rstrip(" ")
    added, line = after[len(shown) :].rstrip(" "), shown[shown.rfind("\n") + 1 :]
    return added if after.startswith(before) and _PLAIN_WORDS.fullmatch(added) and _is_prose(line) else None


def _is_prose(line: str) -> bool:
    """Return whether a line ends in a plain word, and has no markup that more plain text could complete or break."""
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
    return parser.disable("reference")  # pages are rendered apart, so a link could not find its definition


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
    """Return code as highlighted HTML.

    White space takes the style of the token before it, which halves the number of spans that Qt has to lay out.
    """
    tokens: list[tuple[Any, str]] = []
    for kind, value in lexer.get_tokens(text):
        tokens.append((tokens[-1][0] if tokens and value.isspace() else kind, value))
    return pygments.format(tokens, _formatter(style)).removesuffix("\n") or " "


@functools.lru_cache(maxsize=256)
def lexer_for(language: str) -> Future[Lexer]:
    """Return a future of the lexer for a language.

    It is loaded on a thread, because compiling a lexer can take a tenth of a second and would freeze the window.
    """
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
