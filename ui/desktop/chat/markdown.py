"""Turn a model's Markdown into the HTML that Qt shows. Its own HTML stays text, and nothing is ever loaded."""

import functools
import html
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.util import ClassNotFound

PAGE_CHARACTERS = 3000
WEB_LINK = re.compile(r"https?://", re.IGNORECASE)


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


@dataclass
class Rendered:
    code_style: str
    html: str = ""
    code: list[CodeBlock] = field(default_factory=list)


def render(source: str, code_style: str) -> Rendered:
    """Code blocks become the only tables without a border, in the order of `code`."""
    rendered = Rendered(code_style)
    rendered.html = _parser().render(source, {"rendered": rendered})
    return rendered


def page_end(source: str) -> int | None:
    """Where a long text can be cut so that nothing after the cut, however it goes on, changes what is before it.

    Only the last page is rendered again while a reply streams, so a token costs the same early and late.
    """
    if len(source) <= PAGE_CHARACTERS:
        return None
    starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", source))]
    complete = source[: starts[-1]]  # a half-written line may yet turn out to continue the block before it
    blocks = (token.map[0] for token in _parser().parse(complete) if token.level == 0 and token.map)
    for previous, line in itertools.pairwise(itertools.chain([0], blocks)):
        follows_blank_line = line > previous and not source[starts[line - 1] : starts[line]].strip()
        if starts[line] >= PAGE_CHARACTERS and follows_blank_line:
            return starts[line]
    return None


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(WEB_LINK.match(url))


@functools.cache
def _parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    parser.disable("reference")  # a definition on one page could not reach a link on another
    for name, rule in ("fence", _code), ("code_block", _code), ("image", _image), ("table_open", _table):
        parser.add_render_rule(name, rule)
    return parser


def _code(_: Any, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Rendered]) -> str:
    token, rendered = tokens[index], env["rendered"]
    block = CodeBlock(next(iter(token.info.split()), "")[:24], token.content.removesuffix("\n"))
    rendered.code.append(block)
    body = _highlight(block, rendered.code_style)
    cell = f'<td class="code"><pre>{body}</pre></td>'
    return f'<table class="code" width="100%" border="0" cellspacing="0"><tr>{cell}</tr></table>'


def _image(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    return f'<a href="{html.escape(str(token.attrs["src"]))}">[image: {html.escape(token.content)}]</a>'


def _table(*_: Any) -> str:
    return '<table class="data" border="1" cellspacing="0" cellpadding="6">'


@functools.lru_cache(maxsize=16)
def _highlight(block: CodeBlock, style: str) -> str:
    return highlight(block.text, _lexer(block.language), _formatter(style)).removesuffix("\n") or " "


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer:
    try:
        lexer: Lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        lexer = TextLexer(stripnl=False)
    return lexer


@functools.cache
def _formatter(style: str) -> "HtmlFormatter[str]":
    return HtmlFormatter(style=style, nowrap=True, noclasses=True)
