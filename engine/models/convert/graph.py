"""Collect an ONNX graph's nodes, and plan where its weights go in the data file.

No weight is read until `write`. So a model that does not fit its description is refused before any work, and the size
of a conversion is known from a file's header alone.
"""

import collections
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from engine.models.convert.tensor import Rows
from engine.models.names import MICROSOFT

_OPSET = 14  # DirectML refuses 21 before onnxruntime-genai 0.5.0, and the lab runs models on every release
_INLINE_BYTES = 1024
_ALIGNMENT = 4096  # lets the runtime map the weights instead of copying them
_SLICE_VALUES = 2**20  # more would leave the processor's cache
_TRANSPOSED_SLICES = 4  # a transposed slice is written in many short runs, so it is larger
_MOST_THREADS = 4


class Slot(NamedTuple):
    """The room for one tensor in the data file. A transposed one is filled by columns."""

    name: str
    dtype: Any
    shape: tuple[int, ...]
    offset: int
    is_transposed: bool


class _Filling(NamedTuple):
    slots: Sequence[Slot]
    first_row: int
    height: int
    step: int
    produce: Callable[[Rows], Sequence[NDArray[Any]]]


class GraphWriter:
    """Builds the graph `name`. Its weights go into a file of their own, a few rows at a time."""

    def __init__(self, name: str) -> None:
        self.name, self.size_bytes = name, 0
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self._inline: dict[str, Callable[[], NDArray[Any]]] = {}
        self._fillings: list[_Filling] = []

    def constant(self, name: str, array: NDArray[Any]) -> str:
        """Add a small constant tensor, and return its name. A name that was added before keeps its first value."""
        if name not in self.initializers:
            self.initializers[name] = numpy_helper.from_array(array, name)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(f"int64{list(values)}", np.array(values, np.int64))

    def weight(self, name: str, dtype: Any, shape: tuple[int, ...], produce: Callable[[], NDArray[Any]]) -> str:
        """Add a tensor that is small enough to be made in one go, and return its name."""
        if math.prod(shape) * np.dtype(dtype).itemsize < _INLINE_BYTES:
            self.initializers[name] = TensorProto()
            self._inline[name] = lambda: produce().reshape(shape).astype(dtype)
        else:
            self._fillings.append(_Filling([self.reserve(name, dtype, shape)], 0, 1, 1, lambda _: [produce()]))
        return name

    def table(self, name: str, dtype: Any, shape: tuple[int, ...], produce: Callable[[Rows], NDArray[Any]]) -> str:
        """Add a matrix that is made a few rows at a time, and return its name."""
        self.fill([self.reserve(name, dtype, shape)], 0, math.prod(shape[:-1]), shape[-1], lambda rows: [produce(rows)])
        return name

    def reserve(self, name: str, dtype: Any, shape: tuple[int, ...], *, is_transposed: bool = False) -> Slot:
        """Add a tensor whose values `fill` will provide."""
        offset, length = self.size_bytes + -self.size_bytes % _ALIGNMENT, math.prod(shape) * np.dtype(dtype).itemsize
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        tensor = TensorProto(name=name, dims=shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in ("location", f"{self.name}.data"), ("offset", offset), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
        self.initializers[name], self.size_bytes = tensor, offset + length
        return Slot(name, dtype, shape, offset, is_transposed)

    def fill(
        self, slots: Sequence[Slot], first_row: int, height: int, width: int, produce: Callable[[Rows], Sequence[Any]]
    ) -> None:
        """Plan `height` rows of each slot, from `first_row` on. `produce` makes some of them, out of `width` values."""
        values = _SLICE_VALUES * (_TRANSPOSED_SLICES if slots[0].is_transposed else 1)
        self._fillings.append(_Filling(slots, first_row, height, max(1, values // width), produce))

    def op(self, kind: str, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node of the operator `kind`, and return the name of its first output."""
        outputs = outputs or [f"{name}/output_0"]
        self._nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs[0]

    def scope(self, stem: str) -> Callable[..., str]:
        """Return a function that adds a node with a name of its own below `stem`, and returns that of its output.

        An operand that is not a name becomes a constant, and a list one of int64.
        """

        def named(operand: Any, name: str) -> str:
            if isinstance(operand, str):
                return operand
            return self.integers(*operand) if isinstance(operand, list) else self.constant(name, operand)

        def op(kind: str, *operands: Any, output: str = "", **attributes: Any) -> str:
            name = f"{stem}/{kind}_{len(self._nodes)}"
            inputs = [named(operand, f"{name}/{at}") for at, operand in enumerate(operands)]
            return self.op(kind, name, inputs, [output] if output else [], **attributes)

        return op

    def write(self, folder: Path, on_progress: Callable[[int], None]) -> None:
        """Write the weights and then the graph. `on_progress` is told how many more bytes have been written."""
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        waiting = collections.deque[tuple[_Filling, Rows, Future[Any]]]()
        with (folder / f"{self.name}.data").open("wb") as file, ThreadPoolExecutor(threads) as pool:

            def write_oldest() -> None:
                filling, rows, made = waiting.popleft()
                for slot, values in zip(filling.slots, made.result(), strict=True):
                    on_progress(_write_rows(file, slot, filling.first_row + int(rows[0]), values))

            for filling, rows in self._slices():
                waiting.append((filling, rows, pool.submit(_produce, filling, rows)))
                if len(waiting) > 2 * threads:
                    write_oldest()
            while waiting:
                write_oldest()
        for name, produce in self._inline.items():
            self.initializers[name] = numpy_helper.from_array(produce(), name)
        graph = helper.make_graph(self._nodes, "decoder", self.inputs, self.outputs, list(self.initializers.values()))
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets, producer_name="dmlchat")
        onnx.save(model, folder / self.name)

    def _slices(self) -> Iterator[tuple[_Filling, Rows]]:
        for filling in self._fillings:
            for start in range(0, filling.height, filling.step):
                yield filling, np.arange(start, min(start + filling.step, filling.height))


def _produce(filling: _Filling, rows: Rows) -> list[NDArray[Any]]:
    with np.errstate(all="ignore"):  # weights that are no numbers are reported when the model runs
        made = zip(filling.slots, filling.produce(rows), strict=True)
        return [
            np.ascontiguousarray(values.T if slot.is_transposed else values.reshape(len(rows), -1), slot.dtype)
            for slot, values in made
        ]


def _write_rows(file: BinaryIO, slot: Slot, first: int, values: NDArray[Any]) -> int:
    if slot.is_transposed and values.shape != slot.shape:
        for row, run in enumerate(values):
            file.seek(slot.offset + (row * slot.shape[1] + first) * values.itemsize)
            file.write(run.data)
    else:
        file.seek(slot.offset + first * values[0].nbytes)
        file.write(values.data)
    return values.nbytes
