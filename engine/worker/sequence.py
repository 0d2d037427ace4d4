"""The tokens that a backend holds in its KV cache: reading a prompt in chunks, and keeping it for the next one."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from engine.worker import protocol, sampling
from engine.worker.backends.interface import Backend


class Sequence:
    """One prompt and its reply, in a new KV cache. The writer of the reply appends its tokens to `tokens`."""

    def __init__(self, backend: Backend, search: dict[str, Any], prompt: list[int] | None) -> None:
        backend.begin(search, prompt)
        self.tokens, self.read_tokens, self._backend = list(prompt or []), 0, backend

    def prefill(self, chunk_tokens: int | None = None) -> Iterator[int]:
        """Read the rest of the prompt, and after each chunk yield how many of its tokens have been read."""
        total = len(self.tokens)
        while self.read_tokens < total:
            end = self.read_tokens + (self._backend.chunk_tokens(chunk_tokens) or total)
            self._read_to(end if total - end >= self._backend.shortest_chunk_tokens else total)
            yield self.read_tokens

    def _read_to(self, end: int) -> None:
        self._backend.read(self.tokens[self.read_tokens : end])
        self.read_tokens = end


class KeptSequence(Sequence):
    """A sequence that outlives its reply, so that the next prompt is read only from where it differs.

    Each reply must be the one that a new cache would give. Kernels round differently for one token than for many, and
    quantised arithmetic magnifies that. So only what was read in chunks is kept, never what was written token by
    token: a reply is read again, in chunks, while the worker waits for the next message.
    """

    def __init__(self, backend: Backend, search: dict[str, Any]) -> None:
        self._fixed_options = _fixed_options(backend, search)
        super().__init__(backend, self._fixed_options, None)
        self._prompt_tokens, self._images = 0, set[tuple[int, str]]()
        self._reads_reply = self._holds_written_tokens = False

    def rewind_for(self, request: protocol.Generate) -> bool:
        """Keep the start that the request's prompt shares with the cache. Return False if a new cache is needed."""
        if _fixed_options(self._backend, request.search) != self._fixed_options:
            return False
        return self._rewind(min(self.shared_with(request), len(request.tokens) - self._backend.shortest_chunk_tokens))

    def shared_with(self, request: protocol.Generate) -> int:
        """Return how many tokens at the start of the request's prompt this sequence has read."""
        prompt = request.tokens if request.reuse else []
        shared = len(list(itertools.takewhile(bool, map(operator.eq, self.tokens, prompt))))
        return min([shared, self.read_tokens, *(start for start, _ in self._images ^ _images_in(request))])

    def serve(self, request: protocol.Generate) -> None:
        """Take on the request's prompt."""
        self.tokens, self._prompt_tokens = list(request.tokens), len(request.tokens)
        self._reads_reply, self._holds_written_tokens, self._images = request.reuse, True, _images_in(request)

    @property
    def has_unread_reply(self) -> bool:
        has_reply = self._reads_reply and len(self.tokens) > self._prompt_tokens
        unread = self._aligned(len(self.tokens)) - self.read_tokens
        return has_reply and unread >= self._backend.shortest_chunk_tokens

    def read_reply_chunk(self) -> bool:
        """Read one more chunk of the last reply. Return False if the cache is of no further use."""
        if self._holds_written_tokens and not self._rewind(self.read_tokens):
            return False
        shortest = self._backend.shortest_chunk_tokens
        size = shortest if shortest > 1 else self._backend.chunk_tokens(None) or len(self.tokens)
        self._read_to(min(self.read_tokens + size, self._aligned(len(self.tokens))))
        return True

    def _rewind(self, position: int) -> bool:
        reached = self._backend.rewind(self._aligned(max(0, min(position, self.read_tokens))))
        if reached is not None:
            self.read_tokens, self._holds_written_tokens = reached, False
        return reached is not None

    def _aligned(self, position: int) -> int:
        return position - position % self._backend.alignment_tokens


def greedy(search: dict[str, Any]) -> dict[str, Any]:
    """Return search options without those for sampling, for a sequence whose tokens our own sampler chooses."""
    return {key: value for key, value in search.items() if key not in sampling.OPTIONS} | {
        "do_sample": False,
        "top_k": 1,
    }


def _images_in(request: protocol.Generate) -> set[tuple[int, str]]:
    """All images have the same tokens, so it takes their hashes to tell two prompts apart."""
    return {(tile.start, tile.key) for tile in request.tiles}


def _fixed_options(backend: Backend, search: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a sequence begins with and cannot change."""
    return greedy(search) if backend.chooses_tokens else {"max_length": search["max_length"]}
