"""The decode loop for WebGPU, which chooses each token on the GPU and feeds it back there.

Every upload and download makes the driver allocate memory, which takes about as long as a small model's whole step. So
steps are queued in batches, and only their tokens are downloaded.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.shared_types import (
    COLUMNS,
    DRAW_SETTINGS,
    LATEST_TOKENS,
    MOST_DRAWN_FROM,
    SLOTS,
    STATE,
    STATE_HEADER,
    Buffer,
    Loop,
)
from engine.worker import protocol
from engine.worker.backends.direct.runner import Runner, next_chunk_tokens, read_stored, round_up, slots_for, state_for
from engine.worker.backends.interface import Draw, Logits

_SHORTEST_CHUNK_TOKENS, _FIRST_CHUNK_TOKENS, _LONGEST_CHUNK_TOKENS = 32, 64, 512
_BATCH_TARGET_S = 0.06  # text still appears to stream
_PROVIDER_OPTIONS = {"enableGraphCapture": "1", "maxNumPendingDispatches": "128"}  # fewer submissions gain 6%
_NOT_CAPTURED = -1
_SESSIONS_ALLOCATE = hasattr(ort.InferenceSession, "create_ortvalue_from_shape_and_type")  # not in DirectML's 1.24


@dataclass(frozen=True)
class _Call:
    """A session with all of its buffers bound."""

    session: Any
    io: Any
    options: Any
    inputs: dict[str, Any]

    @property
    def state(self) -> Any:
        return self.inputs[STATE]

    def run(self) -> None:
        self.session.run_with_iobinding(self.io, self.options)


class QueuedRunner(Runner):
    device_type = "WebGPU"
    most_drawn_from = MOST_DRAWN_FROM

    def __init__(self, request: protocol.Load, loop: Loop) -> None:
        super().__init__(request, loop)
        self._longest = 1 << (request.binding.longest_chunk_tokens or _LONGEST_CHUNK_TOKENS).bit_length() - 1
        self._shortest = min(_SHORTEST_CHUNK_TOKENS, self._longest)
        self.chunk_tokens, self.batch_tokens = min(_FIRST_CHUNK_TOKENS, self._longest), 1
        self._plugin_options = _PROVIDER_OPTIONS | request.binding.genai_options
        self.session = self._open("model", self._settings, self._plugin_options)
        self._capacity = min(loop.context + self._shortest, max(loop.position_limit, loop.context))
        self._logits = self._buffer(loop.logits.shape, loop.logits.dtype)
        self._inputs, self._outputs = self._kept_buffers(self._capacity, lambda b: self._buffer(b.shape, b.dtype))
        self._inputs |= {buffer.name: self._buffer(buffer.shape, buffer.dtype) for buffer in loop.lora}
        self._inputs |= {weight.name: self._upload(read_stored(loop, weight)) for weight in loop.weights}
        self._outputs["logits"] = self._logits
        self._image_reader: Any = None
        self._has_run: set[int] = set()  # the calls, by their number of tokens
        self._draws = self._buffer([DRAW_SETTINGS + loop.context + 1], "float32")
        self._calls: dict[int, _Call] = {}  # of the model, by the number of tokens
        self._choosers: dict[str, _Call] = {}
        self._last_row: Any = None  # the logits, if they have been downloaded since the last run
        self._uploaded_draw: Draw | None = None
        self._queued: tuple[int, int] | None = None  # the token and the position that the step's state holds
        self.set_adapter({})
        self.set_states(None)

    def set_adapter(self, tensors: dict[str, Any]) -> None:
        for name, padded in self._padded_lora(tensors):
            self._inputs[name].update_inplace(padded)

    def read(self, tokens: list[int], start: int) -> None:
        width, began_s = min(round_up(len(tokens), self._shortest), self._capacity - start), time.perf_counter()
        self._feed(tokens, start, width).run()
        self._last_row = _download(self._logits, self.loop.logits.dtype)
        self.chunk_tokens = next_chunk_tokens(
            self.chunk_tokens, width, time.perf_counter() - began_s, self._shortest, self._longest
        )

    def read_image(self, tokens: list[int], start: int) -> None:
        self._image_reader = self._image_reader or self._open("image", self._settings, self._plugin_options)
        inputs = (
            self._inputs | self._own_inputs(len(tokens)) | {COLUMNS: self._upload(np.arange(start + 1, dtype="i4"))}
        )
        self._fill(call := _bind(self._image_reader, inputs, self._outputs, _NOT_CAPTURED), tokens, start, len(tokens))
        call.run()
        self._last_row = _download(self._logits, self.loop.logits.dtype)

    def write(self, tokens: list[int], start: int) -> Logits:
        self._feed(tokens, start, 1).run()
        self._last_row = None
        return self.logits()[None]

    def logits(self) -> Logits:
        row = _download(self._logits, self.loop.logits.dtype) if self._last_row is None else self._last_row
        return row.ravel().astype(np.float32)

    def run_ahead(self, token: int, start: int, draw: Draw, count: int) -> list[int]:
        began_s, chooser = time.perf_counter(), self._chooser(draw)
        step = self._calls[1] if self._queued == (token, start) else self._feed([token], start, 1)
        for _ in range(count):
            step.run()
            chooser.run()
        chosen: list[int] = _download(step.state, "int32")[STATE_HEADER - count : STATE_HEADER].tolist()
        self._queued, self._last_row = (chosen[-1], start + count), None
        fitting = int(count * _BATCH_TARGET_S / (time.perf_counter() - began_s))
        self.batch_tokens = max(1, min(fitting, LATEST_TOKENS))
        return chosen

    def _fetch_state(self, state: Buffer) -> Any:
        return _download(self._inputs[state.name], state.dtype)

    def _set_state(self, state: Buffer, values: Any) -> None:
        self._inputs[state.name].update_inplace(values)

    def _open_tower(self) -> Any:
        return self._open("tower", self._settings, self._binding.genai_options)

    def _feed(self, tokens: list[int], start: int, width: int) -> _Call:
        """Upload the tokens, and return the call that runs them."""
        self._fill(call := self._call_for(width), tokens, start, width)
        if self.loop.carried and width not in self._has_run:
            # The run that captures a graph executes it twice, which would advance the recurrent states twice.
            self._has_run.add(width)
            before = self.states()
            call.run()
            self.set_states(before)
        return call

    def _fill(self, call: _Call, tokens: list[int], start: int, width: int) -> None:
        (tokens, fed), self._queued = self.feeder.inputs(tokens, start, width), None
        for name, values in {STATE: state_for(tokens, start, width), **fed}.items():
            call.inputs[name].update_inplace(values)

    def _call_for(self, width: int) -> _Call:
        if width not in self._calls:
            # Each captured shape keeps megabytes of memory, so only the two that matter most are captured.
            # Experts download how many of a chunk's tokens each one gets, which a replay would not do again.
            is_captured = width == 1 or (width == self._longest and not self.loop.has_experts)
            graph_id = width if is_captured else _NOT_CAPTURED
            self._calls[width] = _bind(self.session, self._inputs | self._own_inputs(width), self._outputs, graph_id)
        return self._calls[width]

    def _own_inputs(self, width: int) -> dict[str, Any]:
        """Return new buffers for the inputs whose size depends on the number of tokens."""
        fed = {each.name: self._buffer([size or width for size in each.shape], each.dtype) for each in self.loop.fed}
        return fed | {STATE: self._buffer([STATE_HEADER + 2 * width], "int32"), SLOTS: self._upload(slots_for(width))}

    def _chooser(self, draw: Draw) -> _Call:
        name = "greedy" if draw.top_k == 1 else "sampling"
        if name == "sampling" and draw is not self._uploaded_draw:
            self._draws.update_inplace(draw_vector(draw, self.loop.context))
            self._uploaded_draw = draw
        if name not in self._choosers:
            state, session = self._call_for(1).state, self._open(name, {}, self._plugin_options)
            inputs = {"logits": self._logits, STATE: state, "draws": self._draws}
            self._choosers[name] = _bind(session, inputs, {"next": state}, 1)
            self._choosers[name].run()  # the run that captures a graph executes it twice, which would skip a token
            self._queued = None
        return self._choosers[name]

    def _upload(self, array: Any) -> Any:
        buffer = self._buffer(list(array.shape), array.dtype.name)
        buffer.update_inplace(array)
        return buffer

    def _buffer(self, shape: list[int], dtype: str) -> Any:
        if _SESSIONS_ALLOCATE:
            return self.session.create_ortvalue_from_shape_and_type(shape, np.dtype(dtype), self._binding.genai_name)
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(dtype), self._binding.genai_name)


def draw_vector(draw: Draw, context: int) -> Any:
    """Return the input of the graph that draws tokens. engine.shared_types gives its layout."""
    vector = np.zeros(DRAW_SETTINGS + context + 1, np.float32)
    vector[:2], vector[2 + draw.top_k : DRAW_SETTINGS] = (draw.temperature, draw.top_p), -1e30
    vector[DRAW_SETTINGS : DRAW_SETTINGS + len(draw.numbers)] = draw.numbers
    return vector


def _bind(session: Any, inputs: dict[str, Any], outputs: dict[str, Any], graph_id: int) -> _Call:
    io, options = session.io_binding(), ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    for value in session.get_inputs():
        io.bind_ortvalue_input(value.name, inputs[value.name])
    for name, value in outputs.items():
        io.bind_ortvalue_output(name, value)
    return _Call(session, io, options, inputs)


def _download(value: Any, dtype: str) -> Any:
    """Wait for the GPU, and copy one buffer from it. A binding's `copy_outputs_to_cpu` would fetch the whole cache."""
    array = np.empty(value.shape(), dtype)
    ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(array)])
    return array
