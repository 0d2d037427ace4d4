"""A generator that outlives its reply, so that the next prompt is read only from where it differs.

The reply must be the one that a new generator would give. Kernels round differently for a few tokens than for many,
and quantised arithmetic magnifies that. So only what was read in pieces of some length is kept, never what was written:
a reply is read again, while the worker is idle.
"""

import itertools
import operator
from typing import Any

import numpy as np

from engine.worker import sampling
from engine.worker.backends.genai import Generation


class Continuation(Generation):
    def __init__(self, og: Any, model: Any, search: dict[str, Any], longest_piece: int | None) -> None:
        self._fixed = _fixed(search)
        super().__init__(og, model, self._fixed, [], longest_piece)
        self._sampler: sampling.Sampler | None = None
        self._prompt_tokens = 0
        self._reads_reply = False
        self._is_replying = False  # so the generator holds more than was read

    def begin(self, search: dict[str, Any], tokens: list[int], reads_reply: bool) -> None:
        penalty = self._params.get_search_options()["repetition_penalty"]
        self._sampler = sampling.Sampler(search, penalty) if search["do_sample"] else None
        self._tokens, self._prompt_tokens = list(tokens), len(tokens)
        self._reads_reply = reads_reply

    def rewind_for(self, search: dict[str, Any], tokens: list[int]) -> bool:
        """Keep what `tokens` begin with. False if this generator is of no use for them."""
        common = len(list(itertools.takewhile(bool, map(operator.eq, self._tokens, tokens))))
        return _fixed(search) == self._fixed and self._rewind(min(common, len(tokens) - self._shortest_piece))

    def next_token(self) -> int:
        self._is_replying = True
        if self._sampler is None:
            token = super().next_token()
        else:
            if len(self._tokens) > self._prompt_tokens:
                self.generator.append_tokens(np.array(self._tokens[-1:], np.int32))
            token = self._sampler.draw(self.generator.get_logits(), self._tokens)
        self._tokens.append(token)
        return token

    def is_full(self) -> bool:
        return len(self._tokens) >= int(self._fixed["max_length"])

    @property
    def has_unread_reply(self) -> bool:
        has_reply = self._reads_reply and len(self._tokens) > self._prompt_tokens
        return has_reply and len(self._tokens) - self.read > self._shortest_piece

    def read_reply_piece(self) -> bool:
        """False if the generator is of no further use."""
        if self._is_replying and not self._rewind(self.read):
            return False
        self._read_to(self.read + self._shortest_piece)
        return True

    def _rewind(self, length: int) -> bool:
        length = min(length, self.read - 1)  # a rewind to the full length does nothing, and leaves an end token pending
        length = length if length >= self._shortest_piece else 0
        try:
            self.generator.rewind_to(length)
        except RuntimeError:  # a cache that slides, or a recurrent state
            return False
        self.read, self._is_replying = length, False
        return True


def _fixed(search: dict[str, Any]) -> dict[str, Any]:
    """What a generator is made with, and cannot change."""
    fixed = {key: value for key, value in search.items() if key not in sampling.OPTIONS}
    return fixed | {"do_sample": False, "top_k": 1}
