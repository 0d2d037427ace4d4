"""Allow only the tokens that keep a reply within a grammar, such as one made from a JSON schema."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from engine.worker import protocol
from engine.worker.backends.interface import Logits


class ConstraintError(Exception):
    """The grammar could not be followed. The schema or the tokenizer is to blame, and not the backend."""


class Constraint:
    """Follows one reply through its grammar."""

    def __init__(self, extras: protocol.Extras, end_tokens: list[int]) -> None:
        self._extras, self._end_tokens = extras, tuple(dict.fromkeys(end_tokens))
        self._matcher: Any = None  # made with the first logits, which give the size of the vocabulary

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and bool(self._matcher.is_stopped())

    def mask(self, scores: Logits) -> Logits:
        """Return the scores with minus infinity for each token that may not come next."""
        if self._matcher is None:
            self._start(len(scores))
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        return np.where(allowed[: len(scores)], scores, -np.inf)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _start(self, vocabulary: int) -> None:
        import llguidance  # most replies do without it, and other releases of the runtime lack it

        assert self._extras.grammar
        try:
            tokenizer = _tokenizer(self._extras.tokenizer, vocabulary, self._end_tokens)
        except ValueError as error:
            raise ConstraintError(f"This model's tokenizer cannot be used with a grammar: {error}") from error
        self._matcher = llguidance.LLMatcher(tokenizer, self._extras.grammar, log_level=0)
        self._matcher.consume_tokens(tokenizer.tokenize_str(self._extras.begun))

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0].partition(" for token")[0]
            raise ConstraintError(f"The reply cannot follow the JSON schema ({reason[:200]}). Simplify the schema.")


@functools.lru_cache(maxsize=1)
def _tokenizer(file: str, vocabulary: int, end_tokens: tuple[int, ...]) -> Any:
    import llguidance

    document = json.loads(Path(file).read_bytes())
    size = max([vocabulary, *(token["id"] + 1 for token in document.get("added_tokens", []))])
    return llguidance.LLTokenizer(json.dumps(document), n_vocab=size, eos_token=list(end_tokens) or None)
