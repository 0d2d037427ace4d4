"""Cut text into the words that search matches, in the same way for the index and for a query.

SQLite's own tokenizers drop punctuation, and either take a Chinese sentence for one word or miss any word under three
characters. So here each symbol, and each character of a script without spaces, counts as a word. The words of one
unspaced part of a query must then follow each other.
"""

import bisect
import functools
import itertools
import re
import string
import unicodedata

QUERY_LIMIT_CHARACTERS = 500

# Thai and Lao, Myanmar, Khmer, the CJK blocks with kana, Hangul, and the rarer ideographs.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[^\s\x00-\x1f\x7f\ud800-\udfff]")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\ufe0f]")
# To SQLite's "ascii" tokenizer everything beyond ASCII is a letter, so punctuation moves to its full-width twin.
_AS_LETTERS = {ord(mark): ord(mark) + 0xFEE0 for mark in string.punctuation}
_EXCERPT_BEFORE, _EXCERPT_CHARACTERS = 16, 120


def index_text(text: str) -> str:
    return " ".join(_WORD.findall(_fold(text))).translate(_AS_LETTERS)


def match_expression(query: str) -> str:
    """Return a query for FTS5. Every part must be found, the last may be unfinished, and no character is syntax."""
    phrases = [f'"{phrase}"' for part in query.split() if (phrase := index_text(part))]
    return " ".join(phrases) + "*" if phrases else ""


def find_hits(query: str, text: str, most: int) -> list[tuple[int, int]]:
    """Return the start and the end of each place in `text` where a part of `query` is found, up to `most`."""
    folded = _fold(text)
    spans = [match.span() for match in itertools.islice(_pattern(query).finditer(folded), most)]
    if len(folded) == len(text):
        return spans

    def origin(at: int) -> int:
        return bisect.bisect_right(range(1, len(text) + 1), at, key=lambda length: len(_fold(text[:length])))

    return [(origin(start), origin(end)) for start, end in spans]


def excerpt(query: str, text: str) -> str:
    """Return a line of `text` around the query's first hit."""
    hit = next(iter(find_hits(query, text, 1)), (0, 0))[0]
    start = max(0, hit - _EXCERPT_BEFORE)
    if start and (space := text.find(" ", start, hit)) >= 0:
        start = space
    return ("…" if start else "") + " ".join(text[start : start + _EXCERPT_CHARACTERS].split())


@functools.lru_cache(maxsize=1)
def _pattern(query: str) -> re.Pattern[str]:
    parts = sorted(filter(None, map(_fold, query.split())), key=len, reverse=True)
    # Only Latin, Greek and Cyrillic letters are told apart here: the whole of _WORD's class is slow to compile.
    starts = (
        ("(?<![0-9a-z\u00df-\u052f])" if _WORD.fullmatch(part[0] * 2) else "") + re.escape(part) for part in parts
    )
    return re.compile("|".join(starts) or "(?!)")


def _fold(text: str) -> str:
    """Remove the differences that search ignores: case, accents and compatibility forms."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))
