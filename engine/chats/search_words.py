"""Cut text into the words that search matches, in the same way for the index and for a query.

SQLite's own tokenizers drop punctuation, and either take a Chinese sentence for one word or miss any word under three
characters. So here each symbol, and each character of a script without spaces, counts as a word. The words of one
unspaced part of a query must then follow each other.
"""

import bisect
import functools
import itertools
import re
import sqlite3
import string
import unicodedata
from collections.abc import Sequence

QUERY_LIMIT_CHARACTERS = 500

# Thai and Lao, Myanmar, Khmer, the CJK blocks with kana, Hangul, and the rarer ideographs.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[^\s\x00-\x1f\x7f\ud800-\udfff]")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\ufe0f]")
# To SQLite's "ascii" tokenizer everything beyond ASCII is a letter, so punctuation moves to its full-width twin.
_AS_LETTERS = {ord(mark): ord(mark) + 0xFEE0 for mark in string.punctuation}
_PIECE = re.compile(r".{1,256}\S{0,64}", re.DOTALL)  # it ends with a word, so that no letter loses its accents
_SECTION_CHARACTERS = 8192
_EXCERPT_BEFORE, _EXCERPT_CHARACTERS = 16, 120


def index_text(text: str) -> str:
    return " ".join(_WORD.findall(_fold(text))).translate(_AS_LETTERS)


def terms_of(text: str) -> list[str]:
    """Return the words by which a passage is found. In a script without spaces, each pair of characters is one too."""
    words = [word for word in _WORD.findall(_fold(text)) if word.isalnum()]
    pairs = (first + second for first, second in itertools.pairwise(words) if len(first + second) == 2)
    return [*words, *(pair for pair in pairs if not pair.isascii())]


def add_to_index(db: sqlite3.Connection, table: str, number: int | None, text: str) -> None:
    """Put the words of a title or a turn into a search index, under the number of its row."""
    db.execute(f"REPLACE INTO {table} (rowid, words) VALUES (?, ?)", (number, index_text(text)))


def match_expression(query: str) -> str:
    """Return a query for FTS5. Every part must be found, the last may be unfinished, and no character is syntax."""
    phrases = [f'"{phrase}"' for part in query.split() if (phrase := index_text(part))]
    return " ".join(phrases) + "*" if phrases else ""


def find_hits(query: str, text: str, most: int, *, is_phrase: bool = False) -> list[tuple[int, int]]:
    """Return the start and the end of each place in `text` where a part of `query` is found, up to `most`.

    A query that `is_phrase` is found only as a whole, and also inside a word.
    """
    pattern = _phrase_pattern(query) if is_phrase else _pattern(query)
    if text.isascii():
        return [match.span() for match in itertools.islice(pattern.finditer(text.lower()), most)]
    # Folding changes lengths, as from ß to ss. With the text in pieces, only one has to be folded to place a hit.
    pieces = _PIECE.findall(text)
    folded = list(map(_fold, pieces))
    starts, folded_starts = ([0, *itertools.accumulate(map(len, each))] for each in (pieces, folded))

    def origin(at: int) -> int:
        """Return the length of the longest start of the text that folds to at most `at` characters."""
        index = bisect.bisect_right(folded_starts, at, hi=len(pieces)) - 1
        piece, lengths = pieces[index], range(1, len(pieces[index]) + 1)
        return starts[index] + bisect.bisect_right(
            lengths, at - folded_starts[index], key=lambda length: len(_fold(piece[:length]))
        )

    matches = itertools.islice(pattern.finditer("".join(folded)), most)
    return [(origin(match.start()), max(origin(match.end()), origin(match.end() - 1) + 1)) for match in matches]


def excerpt(query: str, text: str, indexed: bytes) -> str:
    """Return a line of `text` around a hit of the query. `indexed` is the text's `index_text`, in UTF-8.

    Folding all of a long text is slow. So it is searched section by section, outwards from where the index has the hit.
    """
    sections: Sequence[int] = range(0, len(text), _SECTION_CHARACTERS)
    if len(sections) > 1:
        phrases = (index_text(part).encode() for part in query.split())
        places = [0 if indexed.startswith(phrase) else indexed.find(b" " + phrase) for phrase in phrases if phrase]
        likely = len(text) * min((at for at in places if at >= 0), default=0) // max(len(indexed), 1)
        sections = sorted(sections, key=lambda start: abs(start + _SECTION_CHARACTERS // 2 - likely))
    hits = (
        start + at
        for start in sections
        for at, _ in find_hits(query, text[start : start + _SECTION_CHARACTERS + 2 * len(query) + 1], 2)
        if at or not start  # a section may begin inside a word, and the one before it overlaps this place
    )
    hit = next(hits, 0)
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


def _phrase_pattern(query: str) -> re.Pattern[str]:
    return re.compile(r"\s+".join(map(re.escape, _fold(query).split())) or "(?!)")


def _fold(text: str) -> str:
    """Remove the differences that search ignores: case, accents and compatibility forms."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))
