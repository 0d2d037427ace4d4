"""The index of some files: their passages, the words of each passage, and its embedding.

An index can always be made again from its files, so one that is damaged or of another format is simply started anew.
"""

import contextlib
import math
import re
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from semantic_text_splitter import TextSplitter

from engine.base.errors import UserError
from engine.base.sqlite import Connection
from engine.chats.records import Source
from engine.chats.search_words import terms_of

INDEX_VERSION = 1
PASSAGE_CHARACTERS, _OVERLAP_CHARACTERS = 700, 100
_CANDIDATES = 50  # that the words supply, and as many again that the embeddings supply
_MOST_TERMS = 64
# In a small index, counting cannot show that these say nothing.
_EMPTY_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a about an and any are as at be by can did do does for from has have how i if in is it many me much my of on "
        "or our s should that the there this to was we were what when where which who why will with you your",
    )
)
_BUSY_TIMEOUT_S = 30.0
_TABLES = f"""
    CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, stamp TEXT NOT NULL, problem TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        number INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT NOT NULL, page INTEGER, text TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS passages_of_files ON passages (path);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (terms, tokenize = 'porter ascii');
    CREATE TABLE IF NOT EXISTS vectors (number INTEGER PRIMARY KEY, vector BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS embedded (number INTEGER PRIMARY KEY);  -- the same numbers, which are quicker to count
    CREATE TABLE IF NOT EXISTS embedder (name TEXT NOT NULL);
    PRAGMA user_version = {INDEX_VERSION};
"""
Vector = NDArray[np.float32]
_NO_VECTORS = np.empty(0, np.int64), np.empty((0, 0), np.float32)


class DamagedIndexError(UserError):
    """The index was found damaged, and has been deleted. Whatever used it can be repeated."""


class Candidate(NamedTuple):
    source: Source
    by_words: float  # its BM25 score, as a share of that of a passage which has each word of the query once
    by_meaning: float  # how far its cosine with the query is above the average of the index


class Index:
    """Any thread may use it, and each call is one transaction. Without a `path`, it is kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        self._is_deleted = False
        self._db: sqlite3.Connection | None = None
        self._matrix: tuple[object, NDArray[np.int64], Vector] | None = None  # a revision, its numbers and vectors

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def delete(self) -> None:
        """Delete the index for good. A thread that is still filling it gets a UserError."""
        with self._lock:
            self._is_deleted = True
            self._delete()

    def stamps(self) -> dict[str, str]:
        """Return the stamp with which each file was stored."""
        with self._transaction() as db:
            return dict(db.execute("SELECT path, stamp FROM files"))

    def problems(self) -> dict[str, str]:
        """Return why each file that has no passages could not be read."""
        with self._transaction() as db:
            return dict(db.execute("SELECT path, problem FROM files WHERE problem IS NOT NULL ORDER BY path"))

    def counts(self) -> tuple[int, int]:
        """Return how many files were read, and how many passages they have."""
        query = "SELECT count(*), (SELECT count(*) FROM passages) FROM files WHERE problem IS NULL"
        with self._transaction() as db:
            files, passages = db.execute(query).fetchone()
        return files, passages

    def put(self, path: str, stamp: str, pages: Sequence[tuple[int | None, str]], problem: str | None = None) -> None:
        """Store a file in the place of what was stored for it. Its name counts among the words of its passages."""
        splitter, name = TextSplitter(PASSAGE_CHARACTERS, _OVERLAP_CHARACTERS), Path(path).stem
        passages = [(page, text) for page, whole in pages for text in splitter.chunks(whole)]
        with self._transaction(write=True) as db:
            _remove(db, path)
            db.execute("INSERT INTO files VALUES (?, ?, ?)", (path, stamp, problem))
            for page, text in passages:
                number = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?)", (path, page, text)).lastrowid
                words = " ".join(terms_of(f"{name} {text}"))
                db.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (number, words))

    def remove(self, paths: Sequence[str]) -> None:
        with self._transaction(write=True) as db:
            for path in paths:
                _remove(db, path)

    def embedder(self) -> str | None:
        """Return the name of the model that made the vectors."""
        with self._transaction() as db:
            return next((name for (name,) in db.execute("SELECT name FROM embedder")), None)

    def unembedded(self, embedder: str) -> list[int]:
        """Return the numbers of the passages that lack a vector of this model. Those of another model are dropped."""
        if self.embedder() != embedder:
            with self._transaction(write=True) as db:
                for table in "vectors", "embedded", "embedder":
                    db.execute(f"DELETE FROM {table}")
                db.execute("INSERT INTO embedder VALUES (?)", (embedder,))
        query = "SELECT number FROM passages INDEXED BY passages_of_files WHERE number NOT IN embedded"
        with self._transaction() as db:
            return [number for (number,) in db.execute(query)]

    def passages(self, numbers: Sequence[int]) -> dict[int, Source]:
        """Return those of these passages that still exist."""
        with self._transaction() as db:
            return _passages(db, numbers)

    def opening(self, count: int) -> list[Source]:
        """Return the first passages."""
        with self._transaction() as db:
            rows = db.execute("SELECT path, page, text FROM passages ORDER BY number LIMIT ?", (count,))
            return [Source(*row) for row in rows]

    def set_vectors(self, embedder: str, vectors: Mapping[int, Sequence[float]]) -> None:
        """Store vectors, unless another process has removed their passages or changed the model meanwhile."""
        with self._transaction(write=True) as db:
            is_current = db.execute("SELECT 1 FROM embedder WHERE name = ?", (embedder,)).fetchone()
            for number in _passages(db, list(vectors)) if is_current else ():
                db.execute("REPLACE INTO vectors VALUES (?, ?)", (number, np.asarray(vectors[number], "<f4").tobytes()))
                db.execute("REPLACE INTO embedded VALUES (?)", (number,))

    def candidates(self, query: str, vector: Sequence[float] | None) -> list[Candidate]:
        """Return the passages that match a query best by its words, and by its vector if it has one."""
        with self._transaction() as db:
            by_words, by_meaning = _by_words(db, query), dict[int, float]()
            numbers, matrix = self._vectors(db, len(vector)) if vector else _NO_VECTORS
            if len(numbers):
                cosines = matrix @ np.asarray(vector, np.float32)
                cosines -= cosines.mean()
                nearest = np.argpartition(-cosines, min(_CANDIDATES, len(numbers)) - 1)[:_CANDIDATES]
                places = np.union1d(nearest, np.flatnonzero(np.isin(numbers, list(by_words))))
                by_meaning = {int(numbers[place]): float(cosines[place]) for place in places}
            found = _passages(db, list(by_words | by_meaning))
        return [Candidate(each, by_words.get(number, 0), by_meaning.get(number, 0)) for number, each in found.items()]

    def _vectors(self, db: sqlite3.Connection, width: int) -> tuple[NDArray[np.int64], Vector]:
        """Return every vector, from memory unless this process or another has changed the index."""
        revision = db.total_changes, db.execute("PRAGMA data_version").fetchone(), width
        if not self._matrix or self._matrix[0] != revision:
            rows = db.execute("SELECT number, vector FROM vectors WHERE length(vector) = ?", (4 * width,)).fetchall()
            matrix = np.frombuffer(b"".join(vector for _, vector in rows), "<f4").reshape(-1, width)
            self._matrix = revision, np.array([number for number, _ in rows], np.int64), matrix
        return self._matrix[1:]

    @contextlib.contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                db = self._db or self._connect()
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with db:
                    yield db
            except sqlite3.DatabaseError as error:
                self._disconnect()
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    step = "Check the free disk space and its permissions, then try again."
                    raise UserError(f"The index {self._path} cannot be used: {error}. {step}") from error
                self._delete()
                raise DamagedIndexError("The index was damaged, and will be made again. Try once more.") from error

    def _connect(self) -> sqlite3.Connection:
        if self._is_deleted:
            raise UserError("The collection has been removed.")
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self._db = db = sqlite3.connect(
            self._path or ":memory:", _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, factory=Connection
        )
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) not in (0, INDEX_VERSION):
            self._delete()
            return self._connect()
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
        if not version:
            db.executescript(f"BEGIN IMMEDIATE; {_TABLES} COMMIT;")
        return db

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = self._matrix = None

    def _delete(self) -> None:
        self._disconnect()
        for ending in ("", "-wal", "-shm") if self._path else ():
            Path(f"{self._path}{ending}").unlink(missing_ok=True)


def _remove(db: sqlite3.Connection, path: str) -> None:
    for table in "words", "vectors", "embedded":
        db.execute(f"DELETE FROM {table} WHERE rowid IN (SELECT number FROM passages WHERE path = ?)", (path,))
    for table in "passages", "files":
        db.execute(f"DELETE FROM {table} WHERE path = ?", (path,))


def _passages(db: sqlite3.Connection, numbers: Sequence[int]) -> dict[int, Source]:
    query = f"SELECT number, path, page, text FROM passages WHERE number IN ({', '.join('?' * len(numbers))})"
    return {number: Source(*row) for number, *row in db.execute(query, numbers)}


def _by_words(db: sqlite3.Connection, query: str) -> dict[int, float]:
    """Score the passages that have any word of a query. A word that most of a large index has is not looked for."""
    (total,) = db.execute("SELECT count(*) FROM passages").fetchone()
    words = list(dict.fromkeys(terms_of(query)))
    terms = [f'"{word}"' for word in ([word for word in words if word not in _EMPTY_WORDS] or words)[-_MOST_TERMS:]]
    counts = {term: db.execute("SELECT count(*) FROM words(?)", (term,)).fetchone()[0] for term in terms}
    telling = [term for term, count in counts.items() if 2 * count <= max(total, 2 * _CANDIDATES)] or terms
    if not telling:
        return {}
    # These are FTS5's own weights, so a score of 1 means a passage of average length that has each word once.
    whole = sum(max(1e-6, math.log((total - counts[term] + 0.5) / (counts[term] + 0.5))) for term in telling)
    rows = db.execute("SELECT rowid, rank FROM words(?) ORDER BY rank LIMIT ?", (" OR ".join(telling), _CANDIDATES))
    return {number: -rank / whole for number, rank in rows}
