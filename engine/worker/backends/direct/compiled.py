"""The decode loop for DirectML. engine.models.loop.compiled says why it has three graphs.

DirectML compiles a graph for each shape, and a captured graph needs the same buffers for every run. So chunks are
padded to one width, and see a window of the cache that only doubles. A turn that meets no new shape compiles and
allocates nothing.
"""

import time
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.shared_types import COLUMNS, LONGEST_COMPILED_CHUNK, SLOTS, STATE, Buffer, Loop
from engine.worker import protocol
from engine.worker.backends.direct.runner import (
    CHUNK_TARGET_S,
    Runner,
    next_chunk_tokens,
    read_stored,
    round_up,
    slots_for,
    state_for,
    zeros_for,
)
from engine.worker.backends.interface import Logits

_SHORTEST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS = 8, LONGEST_COMPILED_CHUNK  # every turn reads one whole chunk
_IMAGE_STEP_TOKENS = 32  # images of about one size share a compiled graph
_FIRST_WINDOW_TOKENS = 512
_TOO_SLOW_S = 2 * CHUNK_TARGET_S
_POOLED_BELOW_BYTES = 2**16
_ROLES = ("store", "chunk", "step", "store_step", "image")
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int32)": np.int32}
_ON_THE_GPU = {"session.disable_cpu_ep_fallback": "1"}


class CompiledRunner(Runner):
    device_type = "DirectML"
    aligns_chunks = True

    def __init__(self, request: protocol.Load, loop: Loop) -> None:
        super().__init__(request, loop)
        self._copiers: dict[tuple[str, bool], Any] = {}
        self._scratch: dict[tuple[str, int], Any] = {}  # the buffers between the graphs, by name and size
        self._captured: dict[tuple[str, int, int], tuple[Any, Any]] = {}
        self._capacity = loop.context + _LONGEST_CHUNK_TOKENS
        self._buffers = {weight.name: self._upload(read_stored(loop, weight)) for weight in loop.weights}
        self._buffers |= {name: self._upload(zeros) for name, zeros in self._padded_lora({})}
        self._buffers["logits"] = self._upload(np.zeros(loop.logits.shape, loop.logits.dtype))
        for kept in self._kept_buffers(self._capacity, lambda buffer: self._upload(zeros_for(buffer))):
            self._buffers |= kept
        settings = self._settings | _ON_THE_GPU | {"ep.dml.enable_graph_capture": "1"}
        self._sessions = {name: self._open(name, settings) for name in _ROLES if name in self._graphs}
        self._takes_columns = {
            name for name, each in self._sessions.items() if COLUMNS in [v.name for v in each.get_inputs()]
        }
        self._last_row: Logits = None
        self.chunk_tokens = self._measure()
        self.set_states(None)

    def set_adapter(self, tensors: dict[str, Any]) -> None:
        for name, padded in self._padded_lora(tensors):
            self._upload(padded, self._buffers[name])

    def _measure(self) -> int:
        """Return the width of a chunk. A step's time bounds a first width, whose own time then bounds the final one."""
        longest = min(_LONGEST_CHUNK_TOKENS, 1 << (self.loop.context - 1).bit_length())
        shortest, width = min(_SHORTEST_CHUNK_TOKENS, longest), 1
        for _ in range(2):
            self._run([0], 0, width)  # which compiles
            width = next_chunk_tokens(0, width, self._run([0], 0, width), shortest, longest)
            if width == longest:
                break
        return width

    def read(self, tokens: list[int], start: int) -> None:
        is_compiled = ("chunk", self.chunk_tokens, self._window_for("chunk", start)) in self._captured
        seconds = self._run(tokens, start, self.chunk_tokens)
        if is_compiled and seconds > _TOO_SLOW_S and self.chunk_tokens > _SHORTEST_CHUNK_TOKENS:
            self.chunk_tokens //= 2  # attention grows with the chat

    def read_image(self, tokens: list[int], start: int) -> None:
        self._run(tokens, start, round_up(len(tokens), _IMAGE_STEP_TOKENS), "image")

    def write(self, tokens: list[int], start: int) -> Logits:
        self._run(tokens, start, 1)
        return self.logits()[None]

    def logits(self) -> Logits:
        return self._last_row.ravel().astype(np.float32)

    def _fetch_state(self, state: Buffer) -> Any:
        return self._download(state)

    def _set_state(self, state: Buffer, values: Any) -> None:
        self._upload(values, self._buffers[state.name])

    def _open_tower(self) -> Any:
        return self._open("tower", self._settings | _ON_THE_GPU)

    def _run(self, tokens: list[int], start: int, width: int, reader: str = "chunk") -> float:
        """Run tokens that are padded to `width`, download the last one's logits, and return the seconds it took."""
        began_s = time.perf_counter()
        tokens, fed = self.feeder.inputs(tokens, start, width)
        for name, values in {STATE: state_for(tokens, start, width), **fed}.items():
            self._upload(values, self._scratch_buffer(name, values))
        for graph in ("step", "store_step") if width == 1 else (reader, "store"):
            if graph in self._sessions:
                self._call(graph, width, self._window_for(graph, start))
        self._last_row = self._download(self.loop.logits)
        return time.perf_counter() - began_s

    def _download(self, buffer: Buffer) -> Any:
        """This takes a binding of its own, as the model's would fetch the whole cache too."""
        io = self._copier(buffer.dtype, pooled=False).io_binding()
        io.bind_ortvalue_output("y", self._buffers[buffer.name])
        return io.copy_outputs_to_cpu()[0]

    def _window_for(self, graph: str, start: int) -> int:
        """Return how many of the cache's columns a graph is given at `start`."""
        if graph not in self._takes_columns:
            return 0
        return min(self._capacity, max(_FIRST_WINDOW_TOKENS, 1 << (start - 1).bit_length()))

    def _call(self, graph: str, width: int, window: int) -> None:
        session = self._sessions[graph]
        if (key := (graph, width, window)) not in self._captured:
            io, options = session.io_binding(), ort.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(len(self._captured) + 1))
            for value in session.get_inputs():
                io.bind_ortvalue_input(value.name, self._buffer_for(value, width, window))
            for value in session.get_outputs():
                io.bind_ortvalue_output(value.name, self._buffer_for(value, width, window))
            self._captured[key] = io, options
        session.run_with_iobinding(*self._captured[key])

    def _buffer_for(self, value: Any, width: int, window: int) -> Any:
        """Return the buffer for an input or an output of one of the graphs."""
        if value.name in self._buffers:
            return self._buffers[value.name]
        integers = {
            STATE: state_for([0], 0, width),
            SLOTS: slots_for(width),
            COLUMNS: np.arange(window, dtype=np.int32),
        }
        if value.name in integers:
            return self._scratch_buffer(value.name, integers[value.name])
        shape = [size if isinstance(size, int) else width for size in value.shape]
        return self._scratch_buffer(value.name, np.zeros(shape, _TYPES[value.type]))

    def _scratch_buffer(self, name: str, first_values: Any) -> Any:
        if (key := (name, first_values.size)) not in self._scratch:
            self._scratch[key] = self._upload(first_values)
        return self._scratch[key]

    def _upload(self, array: Any, into: Any = None) -> Any:
        """Copy an array to the GPU through a session. OrtValue's own methods use the first GPU, whichever is named."""
        copier = self._copier(array.dtype.name, pooled=into is not None and array.nbytes < _POOLED_BELOW_BYTES)
        io = copier.io_binding()
        io.bind_cpu_input("x", array)
        if into is None:
            io.bind_output("y", "dml")
        else:
            io.bind_ortvalue_output("y", into)
        copier.run_with_iobinding(io)
        return into or io.get_outputs()[0]

    def _copier(self, dtype: str, *, pooled: bool) -> Any:
        """The pool rounds sizes up to powers of two. But without it, each upload has the driver allocate."""
        if (dtype, pooled) not in self._copiers:
            settings = _ON_THE_GPU | {"ep.dml.disable_memory_arena": str(int(not pooled))}
            self._copiers[dtype, pooled] = self._open(dtype, settings)
        return self._copiers[dtype, pooled]
