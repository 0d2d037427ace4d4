"""Highlight code with Pygments."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.util import ClassNotFound

NO_LEXER = TextLexer(stripnl=False)
_LONGEST_LANGUAGE = 24
_loader = ThreadPoolExecutor(1, "lexers")


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


def language_of(info: str) -> str:
    """Return the language that the text after a code fence names."""
    return next(iter(info.split()), "")[:_LONGEST_LANGUAGE]


@functools.lru_cache(maxsize=16)
def highlight(text: str, lexer: Lexer, style: str) -> str:
    """Return code as highlighted HTML.

    White space takes the style of the token before it, which halves the number of spans that Qt has to lay out.
    """
    tokens: list[tuple[Any, str]] = []
    for kind, value in lexer.get_tokens(text + "\n"):
        tokens.append((tokens[-1][0] if tokens and value.isspace() else kind, value))
    if lexer is not NO_LEXER and "".join(value for _, value in tokens) != text + "\n":  # some lexers drop characters
        return highlight(text, NO_LEXER, style)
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
        lexer = NO_LEXER
    return lexer


@functools.cache
def _formatter(style: str) -> "HtmlFormatter[str]":
    return HtmlFormatter(style=style, nowrap=True, noclasses=True)
