"""Make up values for a graph's inputs (its feeds), so that it can run without real data."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper

from engine.base.errors import UsageError, UserError
from engine.base.units import format_bytes
from engine.graphs.graph import Graph, Tensors

Shapes = dict[str, list[int]]
Filling = Literal["random", "counting"] | int
INPUT_LIMIT_BYTES = 2**30
_SAMPLE_RATES = ("sr", "sample_rate", "sampling_rate")


@dataclass(frozen=True)
class Sizing:
    """The sizes that free dimensions get, by their place in a tensor."""

    first: int = 1
    middle: int = 8
    last: int = 8
    channels: int | None = None  # the second of four, which in an image is not its height or width

    def at(self, axis: int, rank: int) -> int:
        if (axis, rank) == (1, 4) and self.channels:
            return self.channels
        return self.first if axis == 0 else self.last if axis == rank - 1 else self.middle


def parse_sizes(text: str) -> dict[str, int]:
    """Parse sizes for a graph's free dimensions, written like "batch=2,sequence_length=128"."""
    sizes = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,9})\s*", part)):
            raise UsageError(f"'{part}' is not NAME=SIZE. Write it like sequence_length=128.")
        sizes[match[1]] = int(match[2])
    return sizes


def parse_shapes(texts: Iterable[str]) -> Shapes:
    """Parse whole shapes for a graph's inputs, each written like "input=1x576". A scalar has nothing after its =."""
    shapes = {}
    for text in texts:
        name, equals, sizes = (part.strip() for part in text.rpartition("="))
        if not (name and equals and re.fullmatch(r"(\d{1,9}( ?[xX×,] ?\d{1,9}){0,31})?", sizes, re.ASCII)):
            raise UsageError(f"'{text}' is not NAME=SHAPE. Write it like input=1x576.")
        shapes[name] = [int(size) for size in re.findall(r"\d+", sizes)]
    return shapes


def spelled(shape: Iterable[object]) -> str:
    """Write a shape for a message, such as "1x576" or "scalar"."""
    return "x".join(map(str, shape)) or "scalar"


def declaration(value: onnx.ValueInfoProto) -> str:
    """Describe an input as the graph declares it, such as "float32 [batch, 3, ?]"."""
    kind = value.type.tensor_type
    sizes = (str(each.dim_value) if each.dim_value > 0 else each.dim_param or "?" for each in kind.shape.dim)
    return f"{_dtype(value)} [{', '.join(sizes)}]" if kind.HasField("shape") else f"{_dtype(value)} of any shape"


def shapes_for(graph: Graph, given: Shapes, sizes: Mapping[str, int], sizing: Sizing) -> Shapes:
    """Return a shape for each input: the `given` one, or else its own with the free dimensions filled in.

    A free dimension takes its size from `sizes` by its name, from a given shape that shares it, or else from `sizing`.
    """
    declared = {value.name: value for value in graph.inputs}
    named = {each.dim_param for value in graph.inputs for each in value.type.tensor_type.shape.dim}
    if unknown := set(sizes) - named:
        offered = ", ".join(sorted(filter(None, named))) or "none"
        raise UsageError(f"The model has no free dimension named {min(unknown)}. Its free dimensions: {offered}.")
    chosen = dict(sizes)
    for name, shape in given.items():
        if name not in declared:
            raise UsageError(f"The model has no input named {name[:100]}. Its inputs: {', '.join(declared)}.")
        _require_fit(declared[name], shape)
        dimensions = zip(declared[name].type.tensor_type.shape.dim, shape, strict=False)
        chosen |= {each.dim_param: size for each, size in dimensions if _is_shared(each.dim_param)}

    def size_of(each: Any, axis: int, rank: int) -> int:
        if each.dim_value > 0 or each.dim_param in chosen:
            return int(each.dim_value if each.dim_value > 0 else chosen[each.dim_param])
        size = sizing.at(axis, rank)
        return chosen.setdefault(each.dim_param, size) if _is_shared(each.dim_param) else size

    shapes = {}
    for name, value in declared.items():
        own = value.type.tensor_type.shape.dim
        shapes[name] = (
            given[name] if name in given else [size_of(each, axis, len(own)) for axis, each in enumerate(own)]
        )
    return shapes


def bytes_of(graph: Graph, shapes: Shapes) -> int:
    return sum(math.prod(shapes[value.name]) * dtype_of(value).itemsize for value in graph.inputs)


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    """Return the type of an input's values, or raise a UserError if they are not plain numbers."""
    if (dtype := _dtype(value)).kind not in "biuf" or dtype.isbuiltin != 1:
        raise UserError(f"The input {value.name} is not a tensor of plain numbers, and only those can be fed.")
    return dtype


def filling_of(value: onnx.ValueInfoProto, shape: list[int], integers: int) -> Filling:
    """Return what a made-up input holds: floats from 0 to 1, positions, a rate of 16 kHz, or one integer throughout."""
    if value.name == "position_ids" and shape:
        return "counting"
    if dtype_of(value).kind == "f":
        return "random"
    return 16000 if value.name.lower() in _SAMPLE_RATES and dtype_of(value).itemsize > 1 else integers


def values_for(graph: Graph, shapes: Shapes, integers: int = 1) -> Tensors:
    """Return made-up inputs of these shapes. They are the same each time, and in resources/repro_graph.py.jinja."""
    if bytes_of(graph, shapes) > INPUT_LIMIT_BYTES:
        name, limit = max(shapes, key=lambda name: math.prod(shapes[name])), format_bytes(INPUT_LIMIT_BYTES)
        raise UserError(f"With {name} at {shapes[name]}, the inputs pass the limit of {limit}. Use smaller ones.")
    random, feeds = np.random.default_rng(0), {}
    for value in graph.inputs:
        shape = shapes[value.name]
        if (filling := filling_of(value, shape, integers)) == "random":
            values = random.random(shape, np.float32)
        else:
            values = np.broadcast_to(np.arange(shape[-1]) if filling == "counting" else filling, shape)
        feeds[value.name] = np.array(values, dtype_of(value))
    return feeds


def made_up(graph: Graph, sizes: Mapping[str, int], default: int = 8) -> Tensors:
    """Return made-up inputs. A free dimension that `sizes` does not name is `default`, or 1 if it comes first."""
    return values_for(graph, shapes_for(graph, {}, sizes, Sizing(1, default, default)))


def for_prompt(graph: Graph, tokens: list[int]) -> Tensors:
    """Return the inputs with which a decoder's graph reads all of `tokens` in one run.

    The KV cache is zeroed and exactly as long as the tokens, so it acts like a shared buffer that they fill.
    """
    feeds = made_up(graph, {}, len(tokens))
    for name, array in feeds.items():
        if name == "input_ids":
            feeds[name] = np.array([tokens], array.dtype)
        elif array.dtype.kind == "f":
            feeds[name] = np.zeros_like(array)
    return feeds


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    except KeyError:
        return np.dtype(object)


def _is_shared(name: str) -> bool:
    """Return whether dimensions with this name have one size. Some exporters call every free dimension "?"."""
    return name not in ("", "?", "None", "-1")


def _require_fit(value: onnx.ValueInfoProto, shape: list[int]) -> None:
    own = value.type.tensor_type.shape.dim
    fits = len(own) == len(shape) and all(d.dim_value <= 0 or d.dim_value == n for d, n in zip(own, shape, strict=True))
    if value.type.tensor_type.HasField("shape") and not fits:
        raise UserError(f"The input {value.name} is {declaration(value)}, which {spelled(shape)} does not fit.")
