"""The graphs of the DirectML loop, which keeps the KV cache on the GPU between turns.

DirectML's GroupQueryAttention takes the past to be empty whenever it is given more than one token, and reports no
error. So there are three graphs. "step" writes one token with the model's own attention. "chunk" reads several, with
attention in standard operators, and "store" then puts their keys and values into the cache. The weights are inputs of
all three, so that the GPU holds them once.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from engine.models import weights
from engine.models.graph_facts import attributes
from engine.models.loop.decoder import ATTENTION, Cache, Decoder
from engine.models.loop.editing import (
    FLOAT,
    INT32,
    Nodes,
    copy_of,
    declare,
    floats,
    integers,
    new_model,
    set_all,
    stored_tensor,
)
from engine.models.loop.refusal import UnsupportedGraphError
from engine.models.loop.state import take_state
from engine.shared_types import LoopInput, StoredTensor

_SHARED_FROM_VALUES = 256  # smaller tensors can be shapes or axes, which must stay constants
_COPIED_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.UINT8, TensorProto.INT8, TensorProto.INT32)
_NEVER = 2**30  # a position that no token attends to


def compiled_graphs(model: onnx.ModelProto, decoder: Decoder, context: int) -> dict[str, onnx.ModelProto]:
    """Return the three graphs, and for each type of tensor one that copies it to the GPU. Call `lift_weights` first."""
    for node in (node for node in model.graph.node if node.op_type == ATTENTION):
        _require_plain(node, context)
        # DirectML never reads the total length, but wants it on the CPU.
        node.input[6] = Nodes(model.graph, "").constant(f"{node.output[0]}/unread_length", np.int32(1))
    graphs = {"step": model, "chunk": copy_of(model), "store": copy_of(model)}
    _spell_out_attention(graphs["chunk"].graph, decoder)
    _only_store(graphs["store"].graph, decoder)
    for each in graphs.values():
        take_state(each.graph)
    return graphs | {helper.tensor_dtype_to_np_dtype(kind).name: _copier(kind) for kind in _COPIED_TYPES}


def lift_weights(model: onnx.ModelProto) -> list[StoredTensor]:
    """Make each large external tensor an input of the graph, and return where the worker finds its values."""
    graph, lifted = model.graph, []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) < _SHARED_FROM_VALUES or not weights.place_of(tensor):
            continue
        if tensor.data_type not in _COPIED_TYPES:
            kind = TensorProto.DataType.Name(tensor.data_type).lower()
            raise UnsupportedGraphError(f"DirectML cannot share its weights of the type {kind} between graphs")
        lifted.append(stored_tensor(tensor))
        graph.input.append(declare(tensor.name, tensor.data_type, *tensor.dims))
    names = {tensor.name for tensor in lifted}
    set_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in names])
    return lifted


def _require_plain(node: onnx.NodeProto, context: int) -> None:
    """Refuse an attention that does more than `_spell_out_attention` repeats."""
    given = attributes(node)
    if given.get("do_rotary") or not node.input[1]:
        raise UnsupportedGraphError("its attention is laid out for another provider than DirectML")
    if 0 < given.get("local_window_size", -1) < context:
        raise UnsupportedGraphError("its attention has a sliding window that is shorter than the context")
    if given.get("softcap") or given.get("smooth_softmax", 0) > 0 or any(node.input[9:]):
        raise UnsupportedGraphError("its attention has a soft cap, a bias or a sink, which DirectML lacks")


def _spell_out_attention(graph: onnx.GraphProto, decoder: Decoder) -> None:
    """Attend to the chunk, and to those of the cache's `columns` that lie before it.

    The graph puts out the chunk's keys and values, and leaves the cache unchanged.
    """
    op, caches = Nodes(graph, "/attention"), {cache.past: cache for cache in decoder.caches}
    del graph.output[1:]
    graph.input.append(declare("columns", INT32, "window"))
    positions = op("Reshape", LoopInput.POSITIONS, [-1])
    is_past = op("Less", "columns", op("Gather", positions, integers(0)))
    columns = op("Concat", op("Where", is_past, "columns", integers(_NEVER)), positions, axis=0)
    masks: dict[int, str] = {}

    def by_head(x: str, heads: int, size: int) -> str:
        return op("Transpose", op("Reshape", x, [1, -1, heads, size]), perm=[0, 2, 1, 3])

    def with_past(new: str, cache: Cache) -> str:
        graph.output.append(_new_part(cache))
        op("Identity", new, output=graph.output[-1].name)
        past = op("Gather", cache.past, "columns", axis=2)
        return op("Concat", past, by_head(new, cache.heads, cache.head_size), axis=2)

    for node in graph.node:
        if node.op_type != ATTENTION:
            op.made.append(node)
            continue
        given, cache = attributes(node), caches[node.input[3]]
        heads, size = given["num_heads"], cache.head_size
        keys, values = with_past(node.input[1], cache), with_past(node.input[2], caches[node.input[4]])
        # The heads that share keys go one below the other, so that the cache is not repeated for each of them.
        if (sharing := heads // cache.heads) not in masks:
            rows = op("Reshape", op("Add", positions, np.zeros((sharing, 1), np.int32)), [-1, 1])
            masks[sharing] = op("Where", op("Greater", columns, rows), floats(-1e30), floats(0))
        query = op("Cast", op("Reshape", by_head(node.input[0], heads, size), [1, cache.heads, -1, size]), to=FLOAT)
        scores = op("MatMul", query, op("Transpose", op("Cast", keys, to=FLOAT), perm=[0, 1, 3, 2]))
        scores = op("Add", op("Mul", scores, floats(given.get("scale") or size**-0.5)), masks[sharing])
        mixed = op("MatMul", op("Cast", op("Softmax", scores, axis=3), to=_kind_of(cache)), values)
        mixed = op("Transpose", op("Reshape", mixed, [1, heads, -1, size]), perm=[0, 2, 1, 3])
        op("Reshape", mixed, [1, -1, heads * size], output=node.output[0])
    set_all(graph.node, op.made)


def _only_store(graph: onnx.GraphProto, decoder: Decoder) -> None:
    """Only the query's length decides whether the past counts, so with one query, any number of keys is stored."""
    op, caches = Nodes(graph, "/store"), {cache.past: cache for cache in decoder.caches}
    start = op("Gather", op("Reshape", LoopInput.POSITIONS, [-1]), integers(0))
    results, width = [], 0
    for node in (node for node in graph.node if node.op_type == ATTENTION):
        cache, new = caches[node.input[3]], [_new_part(caches[past]) for past in node.input[3:5]]
        graph.input.extend(new)
        query = np.zeros((1, 1, cache.heads * cache.head_size), cache.dtype)
        operands = [query, *(value.name for value in new), *node.input[3:5], start, node.input[6]]
        counts = {"num_heads": cache.heads, "kv_num_heads": cache.heads}
        results.append(op.several(ATTENTION, node.output[:3], *operands, domain=node.domain, **counts)[0])
        width += query.size
    # An attention whose result is unused no longer writes in place, and fills the cache with scratch memory instead.
    op("Concat", *results, axis=2, output="unread")
    graph.output[0].CopyFrom(declare("unread", _kind_of(decoder.caches[0]), 1, 1, width))
    set_all(graph.node, op.made)


def _new_part(cache: Cache) -> onnx.ValueInfoProto:
    """Declare the keys or the values that a chunk adds to a cache."""
    return declare(f"new/{cache.past}", _kind_of(cache), 1, "width", cache.heads * cache.head_size)


def _kind_of(cache: Cache) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(cache.dtype)))


def _copier(kind: int) -> onnx.ModelProto:
    given, result = (helper.make_tensor_value_info(name, kind, None) for name in "xy")
    model = new_model([given], [result])
    model.graph.node.append(helper.make_node("Identity", ["x"], ["y"]))
    return model
