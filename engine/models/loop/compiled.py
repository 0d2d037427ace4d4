"""The graphs of the DirectML loop, which keeps the KV cache on the GPU between turns.

DirectML's GroupQueryAttention takes the past to be empty whenever it is given more than one token, and reports no
error. So there are three graphs. "step" writes one token with the model's own attention. "chunk" reads several, with
attention in standard operators, and "store" then puts their keys and values into the cache. The weights are inputs of
all of them, so that the GPU holds them once.

That operator also ignores a sliding window. So "step" spells out such layers too, and is then followed by "store_step".
The same two graphs save recurrent states, as no graph may write what other nodes in it still read.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from engine.models.graph_facts import attributes
from engine.models.loop import plain_attention
from engine.models.loop.decoder import ATTENTION, Cache, Decoder
from engine.models.loop.editing import FLOAT, Nodes, copy_of, declare, integers, new_model, set_all
from engine.models.loop.lifting import LIFTED_TYPES
from engine.models.loop.plain_attention import kind_of
from engine.models.loop.plain_delta import spell_out_delta_rule
from engine.models.loop.refusal import UnsupportedGraphError
from engine.models.loop.state import take_state
from engine.shared_types import LONGEST_COMPILED_CHUNK, LoopInput

_Choice = Callable[[onnx.NodeProto], bool]


def compiled_graphs(model: onnx.ModelProto, decoder: Decoder, context: int) -> dict[str, onnx.ModelProto]:
    """Return those graphs, and for each type of tensor one that copies it to the GPU. Call `lift_weights` first."""
    attentions = [node for node in model.graph.node if node.op_type == ATTENTION]
    for node in attentions:
        _require_plain(node)
        # DirectML never reads the total length, but wants it on the CPU.
        node.input[6] = Nodes(model.graph, "").constant(f"{node.output[0]}/unread_length", np.int32(1))
    pasts = [node.input[3] for node in attentions]

    def is_special(node: onnx.NodeProto) -> bool:
        return bool(plain_attention.window_of(node, context)) or pasts.count(node.input[3]) > 1

    def reader(is_chosen: _Choice, most_tokens: int, *, is_image: bool = False) -> onnx.ModelProto:
        _only_read((copy := copy_of(model)).graph, decoder, context, is_chosen, is_image=is_image)
        spell_out_delta_rule(copy.graph, most_tokens)
        return copy

    graphs = {
        "step": reader(is_special, 1),
        "chunk": reader(lambda _: True, LONGEST_COMPILED_CHUNK),
        "store": _store(model, decoder, lambda _: True),
    }
    if decoder.carried or any(map(is_special, attentions)):
        graphs["store_step"] = _store(model, decoder, is_special)
    if plain_attention.sees_whole_images(model.graph):
        graphs["image"] = reader(lambda _: True, LONGEST_COMPILED_CHUNK, is_image=True)
    for each in graphs.values():
        take_state(each.graph)
    return graphs | {helper.tensor_dtype_to_np_dtype(kind).name: _copier(kind) for kind in LIFTED_TYPES}


def _require_plain(node: onnx.NodeProto) -> None:
    """Refuse an attention that does more than engine.models.loop.plain_attention repeats."""
    given = attributes(node)
    if given.get("do_rotary") or not node.input[1]:
        raise UnsupportedGraphError("its attention is laid out for another provider than DirectML")
    if given.get("softcap") or given.get("smooth_softmax", 0) > 0 or any(node.input[9:]):
        raise UnsupportedGraphError("its attention has a soft cap, a bias or a sink, which DirectML lacks")


def _only_read(graph: onnx.GraphProto, decoder: Decoder, context: int, is_chosen: _Choice, *, is_image: bool) -> None:
    """Have a graph leave the states and the chosen caches as they are, and put out what `_store` needs for them."""
    caches = {cache.past: cache for cache in decoder.caches}

    def put_out(op: Nodes, node: onnx.NodeProto) -> None:
        set_all(graph.output, [value for value in graph.output if value.name not in node.output[1:]])
        for new, past in zip(node.input[1:3], node.input[3:5], strict=True):
            if past in caches:
                graph.output.append(_new_part(caches.pop(past)))
                op("Identity", new, output=graph.output[-1].name)

    plain_attention.spell_out(graph, decoder, context, is_chosen, put_out, is_image=is_image)
    for value in (value for value in graph.output if value.name in decoder.carried):
        value.name = f"new/{value.name}"
    for node in graph.node:
        node.output[:] = [f"new/{name}" if name in decoder.carried else name for name in node.output]


def _store(model: onnx.ModelProto, decoder: Decoder, is_chosen: _Choice) -> onnx.ModelProto:
    """Return a graph that writes the new states, and the chosen attentions' new keys and values, into their buffers.

    Only the query's length decides whether the past counts, so with one query, any number of keys is stored.
    """
    graph = (copy := copy_of(model)).graph
    op, caches = Nodes(graph, "/store"), {cache.past: cache for cache in decoder.caches}
    start = op("Gather", op("Reshape", LoopInput.POSITIONS, [-1]), integers(0))
    results, width, written = [], 0, {*decoder.carried}
    for node in (node for node in graph.node if node.op_type == ATTENTION and is_chosen(node)):
        if cache := caches.get(node.input[3]):  # unless an earlier layer shares it
            graph.input.extend(new := [_new_part(caches.pop(past)) for past in node.input[3:5]])
            query = np.zeros((1, 1, cache.heads * cache.head_size), cache.dtype)
            operands = [query, *(value.name for value in new), *node.input[3:5], start, node.input[6]]
            counts = {"num_heads": cache.heads, "kv_num_heads": cache.heads}
            results.append(op.several(ATTENTION, node.output[:3], *operands, domain=node.domain, **counts)[0])
            width, written = width + query.size, written | {*node.output[1:3]}
    for name, state in decoder.carried.items():
        graph.input.append(declare(f"new/{name}", FLOAT, *state.shape))
        op("Identity", f"new/{name}", output=name)
    set_all(graph.output, [value for value in graph.output if value.name in written])
    # An attention whose result is unused does not write in place, and fills the cache with scratch memory.
    if results:
        op("Concat", *results, axis=2, output="unread")
        graph.output.insert(0, declare("unread", kind_of(decoder.caches[0]), 1, 1, width))
    set_all(graph.node, op.made)
    return copy


def _new_part(cache: Cache) -> onnx.ValueInfoProto:
    """Declare the keys or the values that a chunk adds to a cache."""
    return declare(f"new/{cache.past}", kind_of(cache), 1, "width", cache.heads * cache.head_size)


def _copier(kind: int) -> onnx.ModelProto:
    given, result = (helper.make_tensor_value_info(name, kind, None) for name in "xy")
    model = new_model([given], [result])
    model.graph.node.append(helper.make_node("Identity", ["x"], ["y"]))
    return model
