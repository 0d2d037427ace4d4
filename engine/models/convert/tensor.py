"""A tensor in a model's file. It is read a few rows at a time, and only when the converted weights are written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from engine.base.errors import UserError
from engine.models.convert import ggml_types
from engine.models.convert.quantising import Blocks, Floats, Format, quantize
from engine.models.gguf.header import Placed, row_bytes

Rows = NDArray[np.int64]
_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}


class MismatchError(Exception):
    """A model's tensors are not those that its description implies. The message says which."""


@dataclass(frozen=True)
class Tensor:
    """An unread tensor, whose rows are all axes but the last. `read` gives floats, or a quantised `kind`'s bytes."""

    kind: str
    shape: tuple[int, ...]
    read: Callable[[Rows], NDArray[Any]]

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def format(self) -> Format | None:
        """The format that keeps the tensor's own codes, or None if it is not quantised."""
        return ggml_types.FORMATS.get(self.kind)

    def floats(self, rows: Rows) -> Floats:
        stored = self.read(rows)
        return ggml_types.unpack(self.kind, stored).values() if self.format else stored.astype(np.float32, copy=False)

    def blocks(self, rows: Rows, form: Format, scale_dtype: Any) -> Blocks:
        """Return rows in a format: with their own codes if it is their own, and otherwise rounded to it."""
        if form == self.format:
            return ggml_types.unpack(self.kind, self.read(rows))
        return quantize(self.floats(rows), form.bits, form.block, scale_dtype)

    def values(self) -> Floats:
        """Read the whole tensor."""
        return self.floats(np.arange(self.height)).reshape(self.shape)

    def picked(self, height: int, place: Callable[[Rows], Rows]) -> "Tensor":
        """Return a matrix of `height` of this tensor's rows. `place` says where in this tensor they are."""
        return replace(self, shape=(height, self.shape[-1]), read=lambda rows: self.read(place(rows)))

    def part(self, start: int, count: int) -> "Tensor":
        """Return consecutive rows of a matrix, or consecutive values of a vector."""
        if len(self.shape) == 1:
            return self.changed(lambda values: values[start : start + count], (count,))
        return self.picked(count, lambda rows: rows + start)

    def changed(self, change: Callable[[Floats], Any], shape: tuple[int, ...] | None = None) -> "Tensor":
        """Return the result of a function of the whole tensor, which should therefore be small."""
        return computed(shape or self.shape, lambda: change(self.values()))


Tensors = dict[str, Tensor]


def computed(shape: tuple[int, ...], compute: Callable[[], Any]) -> Tensor:
    return Tensor("F32", shape, lambda rows: np.asarray(compute(), np.float32).reshape(-1, shape[-1])[rows])


def joined(parts: Sequence[Tensor], height: int, place: Callable[[Rows], tuple[Rows, Rows]]) -> Tensor:
    """Return a matrix whose rows come from several. `place` gives each row's part, and its row in that part."""
    is_uniform = len({part.kind for part in parts}) == 1

    def read(rows: Rows) -> NDArray[Any]:
        which, within = place(rows)
        reads = (parts[at].read if is_uniform else parts[at].floats for at in np.unique(which))
        pieces = [read(within[which == at]) for read, at in zip(reads, np.unique(which), strict=True)]
        return np.concatenate(pieces)[np.argsort(np.argsort(which, kind="stable"))]

    return Tensor(parts[0].kind if is_uniform else "F32", (height, parts[0].shape[-1]), read)


def stored_tensor(path: Path, placed: Placed) -> Tensor:
    """Return a tensor in a file. The file is not mapped, because it would then count, whole, towards our memory."""
    kind, shape, offset = placed
    dtype = np.dtype(_FLOATS.get(kind, np.uint8))
    length = row_bytes(kind, shape[-1]) if kind in ggml_types.FORMATS else shape[-1] * dtype.itemsize

    def read(rows: Rows) -> NDArray[Any]:
        first, count = int(rows.min()), int(np.ptp(rows)) + 1
        data = np.fromfile(path, np.uint8, count * length, offset=offset + first * length)
        if len(data) < count * length:
            raise UserError(f"{path} changed while it was being converted. Try again.")
        found: NDArray[Any] = data.view(dtype).reshape(count, -1)
        return found if (np.diff(rows) == 1).all() else found[rows - first]

    return Tensor(kind, shape, read)


def take(tensors: Tensors, name: str, *shape: int) -> Tensor:
    """Remove a tensor and return it, or raise a MismatchError unless it has this shape, apart from axes of 1."""
    if (tensor := tensors.pop(name, None)) is None:
        raise MismatchError(f"it lacks the tensor {name}")
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise MismatchError(f"its tensor {name} has the shape {tensor.shape}, but its settings imply {shape}")
    if tensor.kind not in _FLOATS and not tensor.format:
        raise MismatchError(f"its tensor {name} has the type {tensor.kind}")
    return replace(tensor, shape=shape) if tensor.shape[-1] == shape[-1] else tensor.changed(np.asarray, shape)


def split(tensors: Tensors, stem: str, fused: str, widths: dict[str, int]) -> None:
    """If a model has the module `stem.fused`, replace it with the modules whose outputs it joins."""
    for suffix in "weight", "bias":
        if whole := tensors.get(name := f"{stem}.{fused}.{suffix}"):
            whole, start = take(tensors, name, sum(widths.values()), *whole.shape[1:2]), 0
            for part, width in widths.items():
                tensors[f"{stem}.{part}.{suffix}"] = whole.part(start, width)
                start += width
