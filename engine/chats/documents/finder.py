"""Keep the collections indexed, and find the passages that answer a question."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError, describe
from engine.base.progress import Progress, Reporter
from engine.chats.documents.collections import Collection, Collections
from engine.chats.documents.embedding import Embedder, identity_of
from engine.chats.documents.index import Candidate, DamagedIndexError, Index
from engine.chats.documents.scanning import scan, stamps_in
from engine.chats.records import Source
from engine.inference.host import ModelHost
from engine.models.library import Library
from engine.prompt.attachments import Attachment

SUGGESTED_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_WEIGHT_OF_WORDS = 0.8  # against 1 for the meaning, so that a name or a number that matches exactly can come first
_KEPT_ATTACHMENTS = 40


class Unread(msgspec.Struct, frozen=True):
    path: str
    reason: str


class Summary(msgspec.Struct, frozen=True):
    """What the index of a collection holds."""

    name: str
    folder: str
    files: int  # that were read
    passages: int
    unread: list[Unread]

    def in_words(self) -> str:
        unread = f", and {len(self.unread):,} that could not be read" if self.unread else ""
        return f"{self.files:,} file{'' if self.files == 1 else 's'}{unread}"


class Found(NamedTuple):
    sources: list[Source]  # the best first
    notices: list[str]


class Finder:
    """`host` runs the embedding model. Without one in the library, passages are found by their words alone."""

    def __init__(self, collections: Collections, library: Library, host: ModelHost) -> None:
        self.collections, self._library, self._host = collections, library, host
        self._indexes: dict[Collection, Index] = {}
        self._updating: dict[Collection, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._followers: dict[Collection, list[Reporter]] = defaultdict(list)
        self._index_of_attachment = functools.lru_cache(_KEPT_ATTACHMENTS)(_index_of_attachment)

    async def close(self) -> None:
        while self._indexes:
            await off_loop(self._indexes.popitem()[1].close)

    async def add(self, folder: Path, name: str | None = None) -> Collection:
        """Make a folder a collection, unless it is missing or too large. `update` then reads it."""
        await off_loop(stamps_in, folder, [])
        return await off_loop(self.collections.add, folder, name)

    async def remove(self, collection: Collection) -> None:
        """Forget a collection and delete its index. Its folder is not touched."""
        await off_loop(self._index(collection).delete)
        await off_loop(self.collections.remove, collection)

    async def summary(self, collection: Collection) -> Summary:
        index = self._index(collection)
        with contextlib.suppress(DamagedIndexError):
            (files, passages), problems = await off_loop(lambda: (index.counts(), index.problems()))
            return Summary(collection.name, collection.folder, files, passages, [Unread(*p) for p in problems.items()])
        return Summary(collection.name, collection.folder, 0, 0, [])

    async def update(self, collection: Collection, device: str, report: Reporter) -> list[str]:
        """Index what is new or changed in a collection, and return notices. One caller works, and all hear of it."""

        def tell(progress: Progress) -> None:
            for follower in list(self._followers[collection]):
                follower(progress)

        async def work() -> list[str]:
            await in_thread(functools.partial(scan, Path(collection.folder), index), tell)
            return await self._embed(index, await self._embedder_for(index, device), tell)

        index = self._index(collection)
        self._followers[collection].append(report)
        try:
            async with self._updating[collection]:
                with contextlib.suppress(DamagedIndexError):
                    return await work()
                return await work()
        finally:
            self._followers[collection].remove(report)

    async def find(
        self,
        query: str,
        collections: Sequence[Collection],
        attachments: Sequence[Attachment],
        device: str,
        report: Reporter,
        most: int,
    ) -> Found:
        """Return the passages that suit a query best. The collections are brought up to date first.

        If too few match, as for "Summarise this", the attachments' first passages fill the list.
        """
        notices, searched = list[str](), list[Index]()
        for collection in collections:
            try:
                notices += await self.update(collection, device, report)
            except (UserError, OSError) as error:
                notices.append(f"{collection.name} was searched as it was last indexed. {describe(error)}")
            searched.append(self._index(collection))
        attached = [await off_loop(self._index_of_attachment, file) for file in attachments]
        for index in attached:
            notices += await self._embed(index, await self._embedder_for(index, device), report)
        candidates, vectors = list[Candidate](), dict[str, list[float] | None]()
        for index in *searched, *attached:
            embedder = await self._embedder_for(index, device)
            if embedder and (name := embedder.model.name) not in vectors:
                try:
                    (vectors[name],) = await embedder.embed([query], "query")
                except UserError as error:
                    vectors[name] = None
                    notices.append(_by_words_alone(embedder, error))
            candidates += await off_loop(index.candidates, query, vectors[embedder.model.name] if embedder else None)
        share = -(-most // max(1, len(attached)))
        openings = [source for index in attached for source in await off_loop(index.opening, share)]
        return Found(list(dict.fromkeys([*_ranked(candidates), *openings]))[:most], list(dict.fromkeys(notices)))

    def _index(self, collection: Collection) -> Index:
        return self._indexes.setdefault(collection, Index(self.collections.index_path(collection)))

    async def _embedder_for(self, index: Index, device: str) -> Embedder | None:
        """Return the model that an index was made with, or else the library's first embedding model."""
        known, used = await off_loop(lambda: (self._library.models(), index.embedder()))
        models = sorted((each for each in known if each.entry.is_encoder), key=lambda each: identity_of(each) != used)
        return Embedder(self._host, models[0], device) if models else None

    async def _embed(self, index: Index, embedder: Embedder | None, report: Reporter) -> list[str]:
        if embedder:
            try:
                await embedder.fill(index, report)
            except DamagedIndexError:
                raise
            except UserError as error:
                return [_by_words_alone(embedder, error)]
        return []


def _ranked(candidates: list[Candidate]) -> list[Source]:
    """Order passages by both scores. Models differ in how far their cosines spread, so the best one counts as 1."""
    best = max([1e-9, *(each.by_meaning for each in candidates)])
    ordered = sorted(candidates, key=lambda each: -(each.by_meaning / best + _WEIGHT_OF_WORDS * each.by_words))
    return [each.source for each in ordered]


def _index_of_attachment(file: Attachment) -> Index:
    index = Index(None)
    index.put(file.path or file.name, "", file.pages)
    return index


def _by_words_alone(embedder: Embedder, error: UserError) -> str:
    return f"{embedder.model.name} made no embeddings, so passages are found by their words. {error}"
