"""The decode loop for the CPU. Each layer's keys and values are one numpy array."""

import time
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.shared_types import COLUMNS, LONGEST_IN_MEMORY_CHUNK, Buffer, Loop, LoopInput
from engine.worker import protocol, sessions
from engine.worker.backends.direct import rotation
from engine.worker.backends.direct.runner import Runner, next_chunk_tokens, zeros_for
from engine.worker.backends.interface import Logits

# From 32 tokens on, the runtime takes the same kernels whatever a chunk's size, so shorter chunks are padded.
_SHORTEST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS = 32, LONGEST_IN_MEMORY_CHUNK

# Each session has threads of its own, which must not go on spinning beside those that write the reply.
_SECOND_SESSION = {"session.force_spinning_stop": "1"}
_UNPACKED = {"session.disable_prepacking": "1"}


class InMemoryRunner(Runner):
    device_type = "CPU"
    checks_guesses = True

    def __init__(self, request: protocol.Load, loop: Loop) -> None:
        super().__init__(request, loop)
        self.chunk_tokens = _LONGEST_CHUNK_TOKENS
        quick_reader = self._open_quick_reader() if loop.rotated else None  # first, as it needs most memory meanwhile
        self.session = self._open("model", self._settings)
        self.reader = quick_reader or self.session
        self._capacity = min(loop.context + _SHORTEST_CHUNK_TOKENS, max(loop.position_limit, loop.context))
        # Pages that were never written take no memory.
        self._inputs, self._outputs = self._kept_buffers(
            self._capacity, lambda buffer: ort.OrtValue.ortvalue_from_numpy(zeros_for(buffer))
        )
        self._image_reader: Any = None
        self._rows: Logits = None
        self.set_adapter({})

    def set_adapter(self, tensors: dict[str, Any]) -> None:
        """An input that is not bound takes its default, so the bindings are made anew."""
        self._adapter = {name: ort.OrtValue.ortvalue_from_numpy(tensor) for name, tensor in tensors.items()}
        self._bindings: dict[Any, tuple[Any, set[str]]] = {}

    def read(self, tokens: list[int], start: int) -> None:
        width, began_s = max(len(tokens), min(_SHORTEST_CHUNK_TOKENS, self._capacity - start)), time.perf_counter()
        self._run(self.reader, tokens + [0] * (width - len(tokens)), start, range(len(tokens) - 1, len(tokens)))
        self.chunk_tokens = next_chunk_tokens(
            self.chunk_tokens, width, time.perf_counter() - began_s, _SHORTEST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS
        )

    def read_image(self, tokens: list[int], start: int) -> None:
        # Without prepacking, this session uses the weights in their file and makes no second copy.
        self._image_reader = self._image_reader or self._open("image", self._settings | _SECOND_SESSION | _UNPACKED)
        self._run(self._image_reader, tokens, start, range(len(tokens) - 1, len(tokens)))

    def write(self, tokens: list[int], start: int) -> Logits:
        self._run(self.session, tokens, start, range(len(tokens)))
        return self._rows

    def logits(self) -> Logits:
        return self._rows[-1]

    def caches(self) -> list[Any]:
        return [self._outputs[name].numpy() for name in self.loop.caches]

    def _fetch_state(self, state: Buffer) -> Any:
        return self._inputs[state.name].numpy().copy()

    def _set_state(self, state: Buffer, values: Any) -> None:
        self._inputs[state.name].update_inplace(values)

    def _open_tower(self) -> Any:
        return self._open("tower", self._settings | _SECOND_SESSION)

    def _binding_of(self, session: Any) -> tuple[Any, set[str]]:
        """Return a session's binding with all that outlasts a run, and the names of the session's inputs."""
        if session not in self._bindings:
            self._bindings[session] = (io := session.io_binding()), {value.name for value in session.get_inputs()}
            for name, value in (self._inputs | self._adapter).items():
                io.bind_ortvalue_input(name, value)
            for name, value in self._outputs.items():
                io.bind_ortvalue_output(name, value)
        return self._bindings[session]

    def _run(self, session: Any, tokens: list[int], start: int, rows: range) -> None:
        (io, names), end = self._binding_of(session), start + len(tokens)
        real, fed = self.feeder.inputs(tokens[: rows.stop], start, len(tokens))
        values: dict[str, Any] = {
            LoopInput.TOKENS: [real + tokens[rows.stop :]],
            LoopInput.LAST: [end - 1],
            LoopInput.TOTAL: [end],
            LoopInput.ROWS: rows,
            LoopInput.POSITIONS: [range(start, end)],
            COLUMNS: range(start + 1),
        }
        inputs = {name: np.array(value, np.int32) for name, value in values.items() if name in names}
        inputs |= {each.name: zeros_for(each, len(tokens)) for each in self.loop.fed} | fed
        for name, array in inputs.items():
            io.bind_cpu_input(name, array)
        logits = np.empty((1, len(rows), self.vocabulary), self.loop.logits.dtype)
        io.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        session.run_with_iobinding(io)
        self._rows = logits[0].astype(np.float32, copy=False)

    def _open_quick_reader(self) -> Any:
        settings = self._settings | _SECOND_SESSION
        tensors = rotation.rotated_weights(self.loop, rotation.largest_code(self._open("saturation", {})))
        folder = self.loop.weights_folder
        return sessions.open_session(self._graphs["chunk"], folder, self._binding, settings, tensors=tensors)
