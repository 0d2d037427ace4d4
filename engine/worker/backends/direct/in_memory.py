"""The decode loop for the CPU. Each layer's keys and values are one numpy array."""

import time
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.shared_types import Loop, LoopInput
from engine.worker import protocol, sessions
from engine.worker.backends.direct import rotation
from engine.worker.backends.direct.runner import Runner, next_chunk_tokens
from engine.worker.backends.interface import Logits

# From 32 tokens on, the runtime takes the same kernels whatever a chunk's size, so shorter chunks are padded.
_SHORTEST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS = 32, 128


class InMemoryRunner(Runner):
    device_type = "CPU"
    checks_guesses = True

    def __init__(self, request: protocol.Load, loop: Loop) -> None:
        super().__init__(request, loop)
        self.chunk_tokens = _LONGEST_CHUNK_TOKENS
        quick_reader = self._open_quick_reader() if loop.rotated else None  # first, as it needs most memory meanwhile
        self.session = self._open("model", self._settings)
        self.reader = quick_reader or self.session
        self._takes_positions = LoopInput.POSITIONS in {value.name for value in self.session.get_inputs()}
        self._capacity = min(loop.context + _SHORTEST_CHUNK_TOKENS, max(loop.position_limit, loop.context))
        self._caches = {  # pages that were never written take no memory
            (buffer.name, present): ort.OrtValue.ortvalue_from_numpy(np.zeros(buffer.shape, buffer.dtype))
            for present, buffer in self._cache_buffers(self._capacity)
        }
        self._rows: Logits = None
        self.set_adapter({})

    def set_adapter(self, tensors: dict[str, Any]) -> None:
        """An input that is not bound takes its default, so the bindings are made anew."""
        self._adapter = {name: ort.OrtValue.ortvalue_from_numpy(tensor) for name, tensor in tensors.items()}
        self._bindings = {session: session.io_binding() for session in (self.session, self.reader)}
        for io in self._bindings.values():
            for (past, present), cache in self._caches.items():
                io.bind_ortvalue_input(past, cache)
                io.bind_ortvalue_output(present, cache)
            for name, value in self._adapter.items():
                io.bind_ortvalue_input(name, value)

    def read(self, tokens: list[int], start: int) -> None:
        width, began_s = max(len(tokens), min(_SHORTEST_CHUNK_TOKENS, self._capacity - start)), time.perf_counter()
        self._run(self.reader, tokens + [0] * (width - len(tokens)), start, range(len(tokens) - 1, len(tokens)))
        self.chunk_tokens = next_chunk_tokens(
            self.chunk_tokens, width, time.perf_counter() - began_s, _SHORTEST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS
        )

    def write(self, tokens: list[int], start: int) -> Logits:
        self._run(self.session, tokens, start, range(len(tokens)))
        return self._rows

    def logits(self) -> Logits:
        return self._rows[-1]

    def _run(self, session: Any, tokens: list[int], start: int, rows: range) -> None:
        io, end = self._bindings[session], start + len(tokens)
        values: dict[str, Any] = {
            LoopInput.TOKENS: [tokens],
            LoopInput.LAST: [end - 1],
            LoopInput.TOTAL: [end],
            LoopInput.ROWS: rows,
            **({LoopInput.POSITIONS: [range(start, end)]} if self._takes_positions else {}),
        }
        inputs = {name: np.array(value, np.int32) for name, value in values.items()}
        for name, array in inputs.items():
            io.bind_cpu_input(name, array)
        logits = np.empty((1, len(rows), self.vocabulary), self.loop.logits.dtype)
        io.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        session.run_with_iobinding(io)
        self._rows = logits[0].astype(np.float32, copy=False)

    def _open_quick_reader(self) -> Any:
        # The session has threads of its own, which must not go on spinning beside those that write the reply.
        settings = self._settings | {"session.force_spinning_stop": "1"}
        tensors = rotation.rotated_weights(self.loop, rotation.largest_code(self._open("saturation", {})))
        folder = self.loop.weights_folder
        return sessions.open_session(self._graphs["chunk"], folder, self._binding, settings, tensors=tensors)
