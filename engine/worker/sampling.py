"""Choose tokens from logits, with the penalties, limits and constraint that a request asks for.

With GenAI's own options alone, a token is drawn exactly as GenAI draws it, so that a seed gives the same reply on both
backends. GenAI seeds a generator only once, so it cannot sample a second reply repeatably from a KV cache that is kept.
"""

import sys
from collections import Counter
from typing import Any

import numpy as np

from engine.worker import protocol
from engine.worker.backends.interface import Draw, Logits
from engine.worker.constraint import Constraint

OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "random_seed")
NOT_FINITE = "The model's logits are not finite numbers, so the device or the backend computes wrongly."
_SKIPS_A_CERTAIN_DRAW = sys.platform == "linux"  # GCC's library draws no number if there is one candidate


class Sampler:
    """Chooses the tokens of one reply."""

    def __init__(self, request: protocol.Generate, *, shares_draws: bool) -> None:
        """With `shares_draws`, every token uses up a random number, as it does on a device that draws by itself."""
        search, self._extras = request.search, request.extras or protocol.Extras()
        self._top_k = search["top_k"] if search["do_sample"] else 1
        self._temperature, self._top_p = search.get("temperature", 1.0), search.get("top_p", 1.0)
        self._penalty, self._seed = request.repetition_penalty, search.get("random_seed", 0)
        self._random = np.random.RandomState(self._seed)  # the same generator as C++'s mt19937
        self._skips_certain_draws = _SKIPS_A_CERTAIN_DRAW and not shares_draws
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._constraint = Constraint(self._extras, request.end_tokens) if self._extras.grammar else None

    @property
    def is_complete(self) -> bool:
        """Whether the reply has a constraint, and that allows nothing more."""
        return self._constraint is not None and self._constraint.is_complete

    def as_draw(self, most_drawn_from: int, prompt_tokens: int, context: int) -> Draw | None:
        """Return how a device can choose the same tokens by itself, or None if that takes more than it can do."""
        is_plain = self._extras in (protocol.Extras(), protocol.Extras(guess_ahead=True)) and self._penalty == 1
        if not is_plain or self._top_k > most_drawn_from:
            return None
        numbers = np.zeros(context + 1, np.float32)
        numbers[prompt_tokens:] = _uniform(np.random.RandomState(self._seed), len(numbers) - prompt_tokens)
        return Draw(self._top_k, self._top_p, self._temperature, numbers)

    def choose(self, logits: Logits, sequence: list[int]) -> tuple[int, protocol.Logprobs | None]:
        """Return the next token, and its log-probabilities if they were asked for.

        `sequence` holds the prompt and the reply so far. Log-probabilities are the model's own, before any option.
        """
        if not np.isfinite(logits.max()):
            raise FloatingPointError(NOT_FINITE)
        scores = self._penalised(logits, sequence)
        if self._constraint:
            scores = self._constraint.mask(scores)
        token = int(scores.argmax()) if self._top_k == 1 else self._draw(scores)
        self._counts[token] += 1
        if self._constraint:
            self._constraint.consume(token)
        return token, None if self._extras.logprobs is None else _logprobs(logits, token, self._extras.logprobs)

    def _penalised(self, logits: Logits, sequence: list[int]) -> Logits:
        presence, frequency = self._extras.presence_penalty, self._extras.frequency_penalty
        if self._penalty == 1 and not presence and not frequency:
            return logits
        scores = logits.copy()
        if self._penalty != 1:
            seen = scores[sequence]
            scores[sequence] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        scores[list(self._counts)] -= presence + frequency * np.array(list(self._counts.values()), np.float32)
        return scores

    def _draw(self, scores: Logits) -> int:
        if self._top_k > len(scores):  # as GenAI refuses it, so that a Case is valid on both backends or on neither
            raise ValueError(f"top_k ({self._top_k}) is larger than the vocabulary of {len(scores)} tokens.")
        best = _largest(scores, self._top_k)
        weights = np.exp((scores[best] - scores[best[0]]) / self._temperature)
        shares = weights.cumsum(dtype=np.float64)
        within_top_p = np.searchsorted(shares, self._top_p * shares[-1]) + 1
        shares = shares[: min(int(within_top_p), np.count_nonzero(weights >= self._extras.min_p))]
        if len(shares) == 1 and self._skips_certain_draws:
            return int(best[0])
        return int(best[np.searchsorted(shares, _uniform(self._random, 1)[0] * shares[-1])])


def _largest(scores: Logits, count: int) -> Any:
    """Return the indices of the largest scores, in falling order."""
    count = min(count, len(scores))
    best = np.argpartition(scores, -count)[-count:]
    return best[np.argsort(-scores[best])]


def _uniform(random: np.random.RandomState, count: int) -> Any:
    """Return numbers from 0 to 1, each from two of the generator's words, as C++ makes them."""
    low, high = random.randint(2**32, size=(count, 2), dtype=np.uint32).T
    return (high * 2.0**32 + low) / 2.0**64


def _logprobs(logits: Logits, token: int, alternatives: int) -> protocol.Logprobs:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum(dtype=np.float64)), -9999)  # JSON has no infinity
    return [(int(each), float(logprobs[each])) for each in (token, *_largest(logits, alternatives)[:alternatives])]
