"""The tokens that a backend holds in its KV cache: reading a prompt in chunks, and keeping it for the next one."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from engine.worker import protocol, sampling
from engine.worker.backends.interface import Backend

_SHORTEST_CHUNK_TOKENS = 32  # from this size on, a token's chunk changes at most the last bits of its result


class Sequence:
    """One prompt and its reply, in a new KV cache. The backend chooses the tokens, as it would in a user's script."""

    def __init__(
        self, backend: Backend, search: dict[str, Any], prompt: list[int] | None, longest_chunk_tokens: int | None
    ) -> None:
        backend.begin(search, prompt)
        self.read_tokens = 0
        self._backend, self._tokens = backend, prompt or []
        self._shortest_chunk = longest_chunk_tokens // 3 if longest_chunk_tokens else _SHORTEST_CHUNK_TOKENS
        # The last chunk also takes a remainder that is too short, and must still not exceed the longest.
        self._device_chunk = longest_chunk_tokens and longest_chunk_tokens - self._shortest_chunk

    def prefill(self, chunk_tokens: int | None = None) -> Iterator[int]:
        """Read the rest of the prompt, and after each chunk yield how many of its tokens have been read."""
        total = len(self._tokens)
        size = (self._device_chunk or chunk_tokens or total) if self._backend.reads_in_chunks else total
        while self.read_tokens < total:
            end = self.read_tokens + size
            self._read_to(end if total - end >= self._shortest_chunk else total)
            yield self.read_tokens

    def next_token(self) -> int:
        return self._backend.step()

    def is_full(self) -> bool:
        return self._backend.is_done()

    def _read_to(self, end: int) -> None:
        self._backend.read(self._tokens[self.read_tokens : end])
        self.read_tokens = end


class KeptSequence(Sequence):
    """A sequence that outlives its reply, so that the next prompt is read only from where it differs.

    Each reply must be the one that a new cache would give. Kernels round differently for one token than for many, and
    quantised arithmetic magnifies that. So only what was read in chunks is kept, never what was written token by
    token: a reply is read again, in chunks, while the worker waits for the next message.
    """

    def __init__(self, backend: Backend, search: dict[str, Any], longest_chunk_tokens: int | None) -> None:
        self._fixed_options = _fixed_options(search)
        super().__init__(backend, self._fixed_options, None, longest_chunk_tokens)
        self._sampler: sampling.Sampler | None = None
        self._prompt_tokens = 0
        self._reads_reply = False
        self._holds_written_tokens = False

    def rewind_for(self, request: protocol.Generate) -> bool:
        """Keep the start that the request's prompt shares with the cache. Return False if a new cache is needed."""
        prompt = request.tokens if request.reuse else []
        shared = len(list(itertools.takewhile(bool, map(operator.eq, self._tokens, prompt))))
        if _fixed_options(request.search) != self._fixed_options:
            return False
        return self._rewind(min(shared, len(prompt) - self._shortest_chunk))

    def serve(self, request: protocol.Generate) -> None:
        """Take on the request's prompt and its sampling options."""
        search = request.search
        self._sampler = sampling.Sampler(search, request.repetition_penalty) if search["do_sample"] else None
        self._tokens, self._prompt_tokens = list(request.tokens), len(request.tokens)
        self._reads_reply = request.reuse

    def next_token(self) -> int:
        self._holds_written_tokens = True
        if self._sampler is None:
            token = super().next_token()
        else:
            if len(self._tokens) > self._prompt_tokens:
                self._backend.read(self._tokens[-1:])
            token = self._sampler.draw(self._backend.logits(), self._tokens)
        self._tokens.append(token)
        return token

    def is_full(self) -> bool:
        return len(self._tokens) >= int(self._fixed_options["max_length"])

    @property
    def has_unread_reply(self) -> bool:
        has_reply = self._reads_reply and len(self._tokens) > self._prompt_tokens
        return has_reply and len(self._tokens) - self.read_tokens > self._shortest_chunk

    def read_reply_chunk(self) -> bool:
        """Read one more chunk of the last reply. Return False if the cache is of no further use."""
        if self._holds_written_tokens and not self._rewind(self.read_tokens):
            return False
        self._read_to(self.read_tokens + self._shortest_chunk)
        return True

    def _rewind(self, position: int) -> bool:
        # In GenAI, a rewind to the full length does nothing, and would leave an end token pending.
        position = min(position, self.read_tokens - 1)
        position = position if position >= self._shortest_chunk else 0
        if not self._backend.rewind(position):
            return False
        self.read_tokens, self._holds_written_tokens = position, False
        return True


def _fixed_options(search: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a sequence begins with and cannot change. The backend itself only decodes greedily."""
    fixed = {key: value for key, value in search.items() if key not in sampling.OPTIONS}
    return fixed | {"do_sample": False, "top_k": 1}
