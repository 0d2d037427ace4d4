"""The backend that runs a model on plain ONNX Runtime, with one KV cache that stays on the device."""

import importlib
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.worker import protocol, sessions
from engine.worker.backends.direct.runner import Runner
from engine.worker.backends.interface import Backend, Draw, Logits

_RUNNERS = {"in_memory": "InMemoryRunner", "queued": "QueuedRunner", "compiled": "CompiledRunner"}
_GREEDY = Draw(1, 1.0, 1.0, None)


class DirectBackend(Backend):
    """Keeps track of the position in the cache, and leaves the device to its Runner. A rewind costs nothing."""

    runtime, native_library = sessions.RUNTIME, sessions.NATIVE_LIBRARY

    def __init__(self) -> None:
        self._runner: Runner
        self._position = self._limit = 0
        self._stepped: int | None = None  # the token that `step` chose last, which the model has yet to see

    @property
    def alignment_tokens(self) -> int:  # type: ignore[override]
        return self._runner.chunk_tokens if self._runner.aligns_chunks else 1

    def load(self, request: protocol.Load) -> str:
        assert request.loop
        ort.set_default_logger_severity(0 if request.capture else 3)
        module = importlib.import_module(f"{__package__}.{request.loop.kind}")
        self._runner = getattr(module, _RUNNERS[request.loop.kind])(request, request.loop)
        self.checks_guesses, self.most_drawn_from = self._runner.checks_guesses, self._runner.most_drawn_from
        return str(self._runner.device_type)

    def activate(self, adapter_file: str | None) -> None:
        adapter = ort.AdapterFormat.read_adapter(adapter_file) if adapter_file else None
        parameters = adapter.get_parameters() if adapter else {}
        self._runner.set_adapter({name: np.array(value.numpy()) for name, value in parameters.items()})

    def begin(self, search: dict[str, Any], prompt: list[int] | None) -> None:
        if (length := search["max_length"]) > (context := self._runner.loop.context):
            raise ValueError(f"max_length ({length}) is greater than the model's context_length ({context}).")
        self._limit = length
        self.rewind(0)

    def rewind(self, position: int) -> int:
        self._position, self._stepped = position, None
        return position

    def chunk_tokens(self, asked: int | None) -> int:
        return min(self._runner.chunk_tokens, asked or self._runner.chunk_tokens)

    def read(self, tokens: list[int]) -> None:
        self._runner.read(tokens, self._advance(len(tokens)))

    def write(self, tokens: list[int]) -> Logits:
        return self._runner.write(tokens, self._advance(len(tokens)))

    def step(self) -> int:
        if self._stepped is None:
            self._stepped = int(self.logits().argmax())
        elif self.most_drawn_from:
            self._stepped = self.run_ahead(self._stepped, _GREEDY, 1)[0] % self._runner.vocabulary
        else:
            self._stepped = int(self.write([self._stepped]).argmax())
        return self._stepped

    def run_ahead(self, token: int, draw: Draw, most: int) -> list[int]:
        count = min(most, self._runner.batch_tokens)
        return self._runner.run_ahead(token, self._advance(count), draw, count)

    def logits(self) -> Logits:
        return self._runner.logits()

    def is_done(self) -> bool:
        return self._position + 1 >= self._limit

    def end(self) -> None:
        """The cache belongs to the loaded model, so there is nothing to free."""

    def _advance(self, count: int) -> int:
        """Return the position of the next `count` tokens. A GPU would write past its buffers without an error."""
        start, self._position = self._position, self._position + count
        if self._position > self._limit:
            raise ValueError(f"{self._position:,} tokens do not fit the context of {self._limit:,}.")
        return start
