"""One reply's generator, behind calls that are the same on every release from 0.3.0 on."""

from collections.abc import Iterator
from typing import Any

_SHORTEST_PIECE = 32  # from here on, what is computed for a token does not depend on the piece that it is read in


class Generation:
    """Through 0.5.2 the prompt is a parameter, and the caller runs the model. From 0.6.0 tokens are appended."""

    def __init__(
        self, og: Any, model: Any, search: dict[str, Any], tokens: list[int], longest_piece: int | None
    ) -> None:
        import numpy as np

        self.read = 0  # how many of the tokens
        self._tokens = tokens
        self._shortest_piece = longest_piece // 3 if longest_piece else _SHORTEST_PIECE
        self._step = longest_piece and longest_piece - self._shortest_piece  # the last piece also takes what is left
        self._appends = hasattr(og.Generator, "append_tokens")
        self._has_logits = False
        params = og.GeneratorParams(model)
        if self._appends:
            params.set_search_options(**search)
        else:
            params.set_search_options(**{key: value for key, value in search.items() if key != "batch_size"})
            params.input_ids = np.array(tokens, np.int32)
        self.generator = og.Generator(model, params)
        self._params = params  # the old releases keep only a pointer into it

    def prefill(self, chunk_tokens: int | None = None) -> Iterator[int]:
        """Read the prompt, and yield how much is done after each piece."""
        total = len(self._tokens)
        if not self._appends:
            self.generator.compute_logits()
            self._has_logits = True
            yield total
            return
        while self.read < total:
            end = self.read + (self._step or chunk_tokens or total)
            self._read_to(end if total - end >= self._shortest_piece else total)
            yield self.read

    def next_token(self) -> int:
        if not self._appends and not self._has_logits:
            self.generator.compute_logits()
        self._has_logits = False
        self.generator.generate_next_token()
        return int(self.generator.get_next_tokens()[0])

    def is_full(self) -> bool:
        return bool(self.generator.is_done())

    def logits(self) -> Any:
        """Those of the model's latest run, before any penalty."""
        logits = self.generator.get_output("logits")
        return logits.reshape(-1, logits.shape[-1])[-1].astype("float32")

    def _read_to(self, end: int) -> None:
        import numpy as np

        self.generator.append_tokens(np.array(self._tokens[self.read : end], np.int32))
        self.read = end
