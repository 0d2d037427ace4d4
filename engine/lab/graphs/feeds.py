"""Make up values for a graph's inputs (its feeds), so that it can run without real data."""

import math
import re
from collections.abc import Mapping

import numpy as np
from onnx import helper

from engine.base.errors import UsageError, UserError
from engine.base.units import format_bytes
from engine.lab.graphs.graph import Graph, Tensors

FREE_DIMENSION = 8
INPUT_LIMIT_BYTES = 2**30


def parse_sizes(text: str) -> dict[str, int]:
    """Parse sizes for a graph's free dimensions, written like "batch=2,sequence_length=128"."""
    sizes = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,9})\s*", part)):
            raise UsageError(f"'{part}' is not NAME=SIZE. Write it like sequence_length=128.")
        sizes[match[1]] = int(match[2])
    return sizes


def made_up(graph: Graph, sizes: Mapping[str, int], default: int = FREE_DIMENSION) -> Tensors:
    """Return a value for each of the graph's inputs: floats from 0 to 1 with a fixed seed, and ones for integers.

    A free dimension takes its size from `sizes`. One that is not named there is 1 if it is a tensor's first dimension,
    and otherwise `default`.
    """
    random, feeds, total = np.random.default_rng(0), {}, 0
    named = {dimension.dim_param for value in graph.inputs for dimension in value.type.tensor_type.shape.dim}
    if unknown := set(sizes) - named:
        offered = ", ".join(sorted(filter(None, named))) or "none"
        raise UsageError(f"The model has no free dimension named {min(unknown)}. Its free dimensions: {offered}.")
    chosen = dict(sizes)
    for value in graph.inputs:
        kind = value.type.tensor_type
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else object)
        if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
            raise UserError(f"The input {value.name} is not a tensor of plain numbers, so none can be made up for it.")
        shape = [
            each.dim_value
            if each.dim_value > 0
            else chosen.setdefault(each.dim_param or f"{value.name} {axis}", default if axis else 1)
            for axis, each in enumerate(kind.shape.dim)
        ]
        if (total := total + math.prod(shape) * dtype.itemsize) > INPUT_LIMIT_BYTES:
            limit = format_bytes(INPUT_LIMIT_BYTES)
            raise UserError(f"With {value.name} at {shape}, the inputs pass the limit of {limit}. Use smaller ones.")
        values = random.random(shape, np.float32) if dtype.kind == "f" else np.ones(shape, dtype)
        if value.name == "position_ids" and shape:
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        feeds[value.name] = np.array(values, dtype)
    return feeds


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
