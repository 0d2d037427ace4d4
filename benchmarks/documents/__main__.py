"""Measure collections in the window: how often the right passage is found, indexing again, and a large index.

python -m benchmarks.documents

It uses the library's first embedding model, which should be MiniLM or e5-small, or words alone if there is none.
"""

import asyncio
import contextlib
import random
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.desktop import describe_stalls, in_window, scratch_home, stalls
from benchmarks.documents import corpus
from engine.base.background import off_loop
from engine.chats.documents.collections import Collection
from engine.chats.documents.finder import Finder
from engine.chats.documents.index import Index
from engine.chats.documents.scanning import stamps_in
from engine.chats.grounding import MOST_PASSAGES
from engine.chats.records import Source
from ui.desktop.window import Window

SIZES, PASSAGES_IN_A_FILE, REPEATS = (5000, 50_000), 50, 5
WIDTH = 384  # of the vectors of MiniLM and e5-small


async def search(finder: Finder, collection: Collection, question: str) -> list[Source]:
    found = await finder.find(question, [collection], [], "cpu", lambda _: None, MOST_PASSAGES)
    assert not found.notices, found.notices
    return found.sources


async def indexing(finder: Finder, collection: Collection) -> None:
    async def update_s() -> float:
        began_s = time.perf_counter()
        await finder.update(collection, "cpu", lambda _: None)
        return time.perf_counter() - began_s

    with stalls() as passes:
        first_s = await update_s()
    again_s, summary = max([await update_s() for _ in range(REPEATS)]), await finder.summary(collection)
    print(f"Indexing {summary.in_words()}, {summary.passages:,} passages: {first_s:.1f} s; {describe_stalls(passes)}")
    print(f"Indexing them again, unchanged: at most {again_s:.3f} s, which is {again_s / first_s:.4f} of that")


async def quality(finder: Finder, collection: Collection, paths: list[Path]) -> None:
    """Whether a question shares a keyword with its passage is decided by the index's own stemmer."""
    hits: dict[bool, list[bool]] = {True: [], False: []}
    for each, path in zip(corpus.labelled(), paths, strict=True):
        (alone := Index(None)).put("", "", [(None, each.text)])
        found = await search(finder, collection, each.question)
        is_hit = any(Path(source.path) == path and each.answer in " ".join(source.text.split()) for source in found)
        hits[bool(alone.candidates(each.question, None))].append(is_hit)
        if not is_hit:
            print(f"Missed: {each.question}")
    for shares, kind in (True, "that share a keyword"), (False, "that share none"):
        print(
            f"The right passage among the first five, for questions {kind}: {sum(hits[shares])} of {len(hits[shares])}"
        )


def fill(folder: Path, path: Path, sample: Path, passages: int) -> None:
    """Index random passages of the sample, with random vectors: embedding them all would take many minutes."""
    chance, numbers = random.Random(1), np.random.default_rng(1)
    with contextlib.closing(Index(sample)) as index:
        texts, embedder = [each.text for each in index.opening(10**6)], index.embedder()
    for number in range(passages // PASSAGES_IN_A_FILE):
        (folder / f"{number}.txt").touch()
    with contextlib.closing(Index(path)) as index:
        for name, stamp in stamps_in(folder, []).items():
            index.put(name, stamp, list(enumerate(chance.choices(texts, k=PASSAGES_IN_A_FILE), 1)))
        missing = index.unembedded(embedder) if embedder else []
        for start in range(0, len(missing), 1000):
            vectors = {number: list(numbers.normal(0, WIDTH**-0.5, WIDTH)) for number in missing[start : start + 1000]}
            index.set_vectors(embedder or "", vectors)


async def growth(finder: Finder, sample: Collection, home: Path) -> None:
    """A search includes looking for changed files, and embedding the question."""
    medians_s, index_path = [], finder.collections.index_path
    for size in SIZES:
        (folder := home / str(size)).mkdir()
        collection, times_s = await finder.add(folder), []
        await off_loop(fill, folder, index_path(collection), index_path(sample), size)
        with stalls() as passes:
            for each in corpus.labelled():
                began_s = time.perf_counter()
                await search(finder, collection, each.question)
                times_s.append(time.perf_counter() - began_s)
        medians_s.append(statistics.median(times_s))
        times = f"median {medians_s[-1]:.3f} s, the first {times_s[0]:.2f} s"
        print(f"Searching {(await finder.summary(collection)).passages:,} passages: {times}; {describe_stalls(passes)}")
    print(f"The larger / the smaller: {medians_s[1] / medians_s[0]:.1f}")


async def measure(window: Window, home: Path) -> None:
    (folder := home / "documents").mkdir()
    paths = corpus.write(folder)
    await asyncio.sleep(4)  # until the window's own work at the start is over
    finder = await off_loop(lambda: window.controller.service.finder)
    collection = await finder.add(folder)
    await indexing(finder, collection)
    await quality(finder, collection, paths)
    await growth(finder, collection, home)


if __name__ == "__main__":
    with scratch_home() as home:
        in_window(lambda window: measure(window, home.resolve()))
