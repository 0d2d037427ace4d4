"""Draw tokens from logits exactly as GenAI does, so that a seed gives the same reply whichever of the two draws.

GenAI seeds a generator only once, so it cannot sample a second reply repeatably from a KV cache that is kept.
"""

import sys
from typing import Any

import numpy as np

OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "random_seed")
_SKIPS_A_CERTAIN_DRAW = sys.platform == "linux"  # GCC's library draws no number if there is one candidate


class Sampler:
    def __init__(self, search: dict[str, Any], repetition_penalty: float) -> None:
        self._temperature, self._top_k, self._top_p = search["temperature"], search["top_k"], search["top_p"]
        self._penalty = repetition_penalty
        self._random = np.random.RandomState(search["random_seed"])  # the same generator as C++'s mt19937

    def draw(self, logits: Any, sequence: list[int]) -> int:
        """Return the next token. `sequence` holds the tokens so far, to which the repetition penalty applies."""
        if self._penalty != 1:
            seen = logits[sequence]
            logits[sequence] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        best = np.argpartition(logits, -self._top_k)[-self._top_k :]
        best = best[np.argsort(-logits[best])]
        shares = np.exp((logits[best] - logits[best[0]]) / self._temperature).cumsum(dtype=np.float64)
        shares = shares[: np.searchsorted(shares, self._top_p * shares[-1]) + 1]
        if len(shares) == 1 and _SKIPS_A_CERTAIN_DRAW:
            return int(best[0])
        low, high = self._random.randint(2**32, size=2, dtype=np.uint32).tolist()
        return int(best[np.searchsorted(shares, (high * 2**32 + low) / 2**64 * shares[-1])])
