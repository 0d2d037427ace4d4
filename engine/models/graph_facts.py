"""Learn what a model's ONNX graph says about its layout and its needs, without reading its external weights."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from engine.base.errors import UserError
from engine.models import weights
from engine.models.allowed_options import plain_provider_name
from engine.models.folder import GenaiFolder, file_stamp
from engine.models.names import CARRIED_OUT, HOST_TABLE, ROTARY_TABLES
from engine.providers.devices import CPU
from engine.providers.directml import HIGHEST_MATMUL_RANK
from engine.providers.provider import Provider
from engine.providers.table import provider_named

# Operators whose output has the rank of their first input, and those whose output has the highest rank of any input.
_KEEP_RANK = {
    "Cast", "Concat", "Erf", "Exp", "GroupQueryAttention", "Identity", "LayerNormalization", "MatMulNBits",
    "Neg", "Relu", "RotaryEmbedding", "Sigmoid", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization",
    "Slice", "Softmax", "Split", "Sqrt", "Tanh", "Tile", "Transpose",
}  # fmt: skip
_BROADCAST = {"Add", "Sub", "Mul", "Div", "Pow", "Where", "MatMul", "Max", "Min"}


@dataclass(frozen=True)
class GraphFacts:
    """The properties of a graph that decide where it can run and how much memory it needs."""

    ir_version: int
    opset: int
    producer: str
    quantisation: str
    built_for: str  # "cpu", "cuda", "dml" and so on, or "any"
    has_fused_attention: bool  # attention that takes q, k and v packed, or rotates them itself
    high_rank_matmuls: list[str]  # the names of the MatMul nodes with more dimensions than DirectML allows
    value_bytes: int  # the size of one activation
    lookup_bytes: int  # the size of the embedding tables, of which a run reads only a few rows
    idle_bytes: int  # see the function of that name
    cache_width: int  # how many values the KV caches hold for each token, if the graph states their shapes
    quantised_weights: int  # how many there are, which is also their size at 8 bits

    @property
    def is_quantised(self) -> bool:
        return self.quantised_weights > 0

    def facts(self, provider: Provider) -> dict[str, str]:
        """Return what `provider` cannot run in this graph, as facts for engine.known_issues to match."""
        facts = {}
        if self.high_rank_matmuls and provider.highest_matmul_rank:
            facts["high-rank-matmul"] = f"The MatMul node {self.high_rank_matmuls[0]} has more than four dimensions."
        if self.has_fused_attention and not provider.runs_fused_attention:
            facts["not-built-for-directml"] = f"Its graph is laid out for the {self.built_for.upper()} provider."
        return facts


@dataclass(frozen=True)
class GraphFiles:
    """What an .onnx file would make the runtime read besides itself."""

    sizes: dict[str, int]  # the location of each file of weights, with the least size in bytes that it must have
    is_whole: bool
    compiled_for: str | None = None  # the provider, if the file holds compiled code in place of ONNX operators


def load_graph(path: Path) -> onnx.ModelProto:
    """Parse an .onnx file without its external weights, or raise a UserError if it is damaged."""
    return _require_whole(_parse(path), path)


def outline(path: Path) -> onnx.ModelProto:
    """Return a model's graph without its initializers' values, for reading its structure.

    The result is cached and shared between callers, so it must not be changed.
    """
    return _require_whole(_outline(path, file_stamp(path)), path)


def graph_files(path: Path) -> GraphFiles:
    """Return what an .onnx file refers to, as far as it can be parsed."""
    return _graph_files(path, file_stamp(path))


@functools.lru_cache(maxsize=256)
def _graph_files(path: Path, stamp: object) -> GraphFiles:
    model = _outline(path, stamp)
    sizes, is_whole = dict.fromkeys(sorted(weights.files_of(model)), 1), _is_whole(model)
    for tensor in weights.stored(model):
        if place := weights.place_of(tensor):
            try:
                sizes[place["location"]] = max(weights.end_of(tensor), sizes[place["location"]])
            except (KeyError, ValueError):
                is_whole = False
    sources = (
        next((each.s.decode(errors="replace") for each in node.attribute if each.name == "source"), "")
        for node in weights.nodes_of(model)
        if node.op_type == "EPContext"
    )
    return GraphFiles(sizes, is_whole, next(sources, None))


@functools.lru_cache(maxsize=4)
def _outline(path: Path, _stamp: object) -> onnx.ModelProto:
    model = _parse(path)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    return onnx.ModelProto.FromString(model.SerializeToString())  # protobuf frees memory only with the whole message


def _parse(path: Path) -> onnx.ModelProto:
    """Parse an .onnx file. One that is no protobuf gives an empty model."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return onnx.ModelProto()


def _is_whole(model: onnx.ModelProto) -> bool:
    """Return whether a model is complete. A file cut between two fields parses, but lacks the final operator sets."""
    return bool(model.graph.output and model.opset_import)


def _require_whole(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    if not _is_whole(model):
        raise UserError(f"{path} is not an ONNX model: it is damaged or incomplete. Get a fresh copy.")
    return model


def read_graph_facts(folder: GenaiFolder) -> GraphFacts:
    decoder = folder.config.model.decoder
    model = outline(folder.graph_path)
    graph = model.graph
    activation = [value for value in graph.output if not value.name.startswith(CARRIED_OUT)][-1]
    float_type = helper.tensor_dtype_to_np_dtype(activation.type.tensor_type.elem_type)
    products = [attributes(node) for node in graph.node if node.op_type == "MatMulNBits"]
    blocks = Counter(f"{each.get('bits', 4)}-bit in blocks of {each.get('block_size')}" for each in products)
    has_fused_attention = any(
        node.op_type == "GroupQueryAttention" and (attributes(node).get("do_rotary") or not any(node.input[1:2]))
        for node in graph.node
    )
    named = [plain_provider_name(name) for options in decoder.session_options.provider_options for name in options]
    if not has_fused_attention:
        built_for = named[0] if named else "any"
    else:
        able = (name for name in named if provider_named(name).runs_fused_attention)
        built_for = next(able, "cuda" if float_type == "float16" else CPU)
    computed = {name for node in graph.node for name in node.input[node.op_type == "Gather" :]}
    tables = [tensor for tensor in graph.initializer if tensor.external_data and tensor.name not in computed]
    return GraphFacts(
        ir_version=model.ir_version,
        opset=next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0),
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        quantisation=", ".join([*(kind for kind, _ in blocks.most_common()), f"{float_type} activations"]),
        built_for=built_for,
        has_fused_attention=has_fused_attention,
        value_bytes=float_type.itemsize,
        lookup_bytes=sum(map(_size_bytes, tables)),
        idle_bytes=idle_bytes(graph.initializer),
        cache_width=cache_width(graph.input),
        quantised_weights=sum(each.get("K", 0) * each.get("N", 0) for each in products),
        high_rank_matmuls=high_rank_matmuls(graph),
    )


def high_rank_matmuls(graph: onnx.GraphProto) -> list[str]:
    """Return the names of a graph's MatMul nodes that have more dimensions than DirectML allows."""
    ranks = _ranks(graph)
    return [
        node.name or node.output[0]
        for node in graph.node
        if node.op_type in ("MatMul", "FusedMatMul")
        and any(ranks.get(name, 0) > HIGHEST_MATMUL_RANK for name in node.input)
    ]


def cache_width(inputs: Iterable[onnx.ValueInfoProto]) -> int:
    """Return how many values the KV caches among a decoder's inputs hold for each token."""
    caches = (value.type.tensor_type.shape.dim for value in inputs if value.name.startswith("past"))
    return sum(sizes[1].dim_value * sizes[3].dim_value for sizes in caches if len(sizes) == 4)


def idle_bytes(tensors: Iterable[onnx.TensorProto]) -> int:
    """Return the size of the tables in a graph for our own loop of which little or nothing goes to the device."""
    return sum(_size_bytes(tensor) for tensor in tensors if tensor.name.startswith((HOST_TABLE, *ROTARY_TABLES)))


def _size_bytes(tensor: onnx.TensorProto) -> int:
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values, by their names."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _ranks(graph: onnx.GraphProto) -> dict[str, int]:
    """Return a lower bound on the rank of each tensor in a graph, by its name.

    ONNX's own shape inference is of no use here, because it stops at the first of Microsoft's operators.
    """
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    lengths: dict[str, int] = {}  # the lengths of the small vectors that hold shapes and axes

    def note(name: str, tensor: onnx.TensorProto) -> None:
        ranks[name] = len(tensor.dims)
        if len(tensor.dims) == 1:
            lengths[name] = tensor.dims[0]

    for tensor in graph.initializer:
        note(tensor.name, tensor)
    for node in graph.node:
        if not node.output:
            continue
        known, output, kind = [ranks.get(name, 0) for name in node.input] or [0], node.output[0], node.op_type
        second = lengths.get(node.input[1], 0) if len(node.input) > 1 else 0
        if kind == "Constant":
            value = next(iter(attributes(node).values()), None)
            note(output, value if isinstance(value, onnx.TensorProto) else onnx.TensorProto(dims=_dims(value)))
            continue
        if kind == "Concat":
            lengths[output] = sum(lengths.get(name, 1) for name in node.input)
        by_kind = {
            "Reshape": second,
            "Expand": max(known[0], second),
            "Unsqueeze": known[0] + (second or len(attributes(node).get("axes", []))) if kind == "Unsqueeze" else 0,
            "Gather": sum(known) - 1,
        }
        rank = max(known) if kind in _BROADCAST else known[0] if kind in _KEEP_RANK else by_kind.get(kind, 0)
        for name in node.output if kind == "Split" else [output]:
            ranks[name] = max(rank, ranks.get(name, 0))
    return ranks


def _dims(value: object) -> list[int]:
    return [len(value)] if isinstance(value, list) else []
