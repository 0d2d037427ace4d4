"""Recognise a decoder's graph, and give it the inputs that all of our loops feed.

A GenAI graph works out the length of the text from an attention mask, and computes logits for every token. The loops
instead state the length, and ask only for the rows of logits that they need. So they can read tokens at any position
of one KV cache, and can pad a chunk.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx

from engine.models.confinement import shown
from engine.models.folder import GenaiFolder
from engine.models.graph_facts import attributes
from engine.models.loop.editing import (
    INT32,
    INT64,
    Nodes,
    declare,
    dtype_of,
    prune,
    reads,
    set_all,
    sizes_of,
    stored_tensor,
)
from engine.models.loop.refusal import UnsupportedGraphError
from engine.models.lora.base_model import open_base
from engine.models.names import CARRIED_IN, CARRIED_OUT, HOST_TABLE, ROTARY_TABLES, SHORT_TABLE, TABLE_PADDING
from engine.shared_types import Buffer, FedInput, LoopInput, StoredTensor

ATTENTION = "GroupQueryAttention"
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_AFTER_THE_HEAD = re.compile("Cast|Add|Mul|Div|Tanh|Identity")  # a bias, a scale, a soft cap or a LoRA branch
_PICKS_LAST_ROW = re.compile("Unsqueeze|Gather|Slice")


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer. Its input and its output are bound to the same buffer.

    Layers that share their keys have one input, and an output each.
    """

    past: str
    present: str
    heads: int
    head_size: int
    dtype: str


@dataclass(frozen=True)
class Decoder:
    """What a loop needs to know about a decoder's graph."""

    caches: list[Cache]
    vocabulary: int
    logits_dtype: str
    lora_inputs: list[onnx.ValueInfoProto]
    carried: dict[str, Buffer]  # these three are as in Loop
    fed: list[Buffer]
    host_table: list[StoredTensor]


def rewrite(model: onnx.ModelProto, folder: GenaiFolder, context: int) -> Decoder:
    """Change a decoder's graph in place so that it takes the inputs of LoopInput, and puts out only "logits", the
    caches and the recurrent states. Raises UnsupportedGraphError unless it is a decoder with GroupQueryAttention.
    """
    graph, names = model.graph, folder.config.model.decoder.inputs
    caches = _caches(graph, folder)
    logits = next((value for value in graph.output if value.name == "logits"), None)
    if logits is None or logits.type.tensor_type.elem_type not in _FLOAT_TYPES:
        raise UnsupportedGraphError("its graph has no fp16 or fp32 output named logits")
    vocabulary = (sizes_of(logits) or [0])[-1] or folder.config.model.vocab_size
    logits.CopyFrom(declare("logits", logits.type.tensor_type.elem_type, 1, "row_count", vocabulary))
    states = (value for value in graph.input if value.name.startswith(CARRIED_IN))
    carried = {value.name.replace(CARRIED_IN, CARRIED_OUT): _buffer(value) for value in states}
    host_table = [stored_tensor(tensor) for tensor in graph.initializer if tensor.name.startswith(HOST_TABLE)]
    presents, logits_dtype = {*carried, *(cache.present for cache in caches)}, dtype_of(logits)
    set_all(graph.output, [logits, *(value for value in graph.output if value.name in presents)])
    _pick_rows(graph)
    if folder.is_direct_only:  # the converter gave it our inputs
        _fit_tables(graph, context)
    else:
        _take_lengths(graph, names.input_ids, names.position_ids)
        _fix_mask(graph, names.attention_mask, context)

    known = {*LoopInput, *FedInput, *(cache.past for cache in caches), *(state.name for state in carried.values())}
    adapted = {name for slot in open_base(folder).slots.values() for name in slot.names}
    defaults = {tensor.name for tensor in graph.initializer}
    set_all(graph.input, [value for value in graph.input if value.name not in defaults - adapted])
    if strange := next((value.name for value in graph.input if value.name not in known | adapted), None):
        raise UnsupportedGraphError(f"its graph needs the input {shown(strange)}, which only GenAI supplies")
    lora_inputs = [value for value in graph.input if value.name in adapted]
    fed = [_buffer(value) for value in graph.input if value.name in set(FedInput)]
    return Decoder(caches, vocabulary, logits_dtype, lora_inputs, carried, fed, host_table)


def _buffer(value: onnx.ValueInfoProto) -> Buffer:
    return Buffer(value.name, dtype_of(value), sizes_of(value))


def _fit_tables(graph: onnx.GraphProto, context: int) -> None:
    """Cut the rotary tables down to the context, as a GPU would hold all of them.

    Long RoPE has other tables for a context within the trained length. A whole chat uses those that its context calls
    for, so the cache never has to be computed again half-way.
    """
    tables = {tensor.name: tensor for tensor in graph.initializer if tensor.name.startswith(ROTARY_TABLES)}
    rows = context + TABLE_PADDING
    short = {name for name, table in tables.items() if name.endswith(SHORT_TABLE) and table.dims[0] >= rows}
    for node in graph.node:
        node.input[:] = [name + SHORT_TABLE if name + SHORT_TABLE in short else name for name in node.input]
    for table in tables.values():
        if table.dims[0] > rows:
            for length in (entry for entry in table.external_data if entry.key == "length"):
                length.value = str(int(length.value) // table.dims[0] * rows)
            table.dims[0] = rows
    prune(graph)


def _caches(graph: onnx.GraphProto, folder: GenaiFolder) -> list[Cache]:
    inputs, outputs = {value.name: value for value in graph.input}, {value.name for value in graph.output}
    caches = []
    for node in (node for node in graph.node if node.op_type == ATTENTION):
        if len(node.input) < 7 or len(node.output) < 3:
            raise UnsupportedGraphError("an attention in its graph has no KV cache")
        for past, present in zip(node.input[3:5], node.output[1:3], strict=True):
            if past not in inputs or present not in outputs or len(sizes := sizes_of(inputs[past])) != 4:
                raise UnsupportedGraphError("its attention does not keep a KV cache of its own for each layer")
            if inputs[past].type.tensor_type.elem_type not in _FLOAT_TYPES:
                raise UnsupportedGraphError("its KV cache is neither fp16 nor fp32")
            if sizes[2]:
                raise UnsupportedGraphError("its KV cache has a fixed length")
            heads, head_size = attributes(node).get("kv_num_heads"), sizes[3] or folder.config.model.decoder.head_size
            caches.append(Cache(past, present, heads or sizes[1], head_size, dtype_of(inputs[past])))
    if not caches:
        raise UnsupportedGraphError(f"its attention is not {ATTENTION}, the only kind that updates a KV cache in place")
    return caches


def _pick_rows(graph: onnx.GraphProto) -> None:
    """Have the output layer see only the positions that the input ROWS lists."""
    producers = {name: (index, node) for index, node in enumerate(graph.node) for name in node.output}

    def before(name: str, skipped: re.Pattern[str]) -> str:
        for _ in graph.node:  # a damaged graph can hold a circle
            if name not in producers or not (node := producers[name][1]).input or not skipped.fullmatch(node.op_type):
                break
            name = node.input[0]
        return name

    index, head = producers.get(before("logits", _AFTER_THE_HEAD), (0, None))
    if head is None or "MatMul" not in head.op_type or not head.input or head.input[0] not in producers:
        raise UnsupportedGraphError("its graph does not end in an output layer that is a matrix product")
    hidden, op = head.input[0], Nodes(graph, "/rows")
    picked = op("Gather", before(hidden, _PICKS_LAST_ROW), LoopInput.ROWS, axis=1)
    for node in graph.node:
        node.input[:] = [picked if name == hidden else name for name in node.input]
    graph.node.insert(min(index, producers[hidden][0] + 1), op.made[0])


def _take_lengths(graph: onnx.GraphProto, ids: str, positions: str) -> None:
    """Replace the graph's ids, its positions and the lengths that it takes from the mask with our own inputs."""
    op, inputs = Nodes(graph, "/inputs"), {value.name: value for value in graph.input}
    if ids not in inputs:
        raise UnsupportedGraphError("its graph takes embeddings or another input in place of token ids")
    op("Cast", LoopInput.TOKENS, to=inputs[ids].type.tensor_type.elem_type, output=ids)
    op("Cast", LoopInput.POSITIONS, to=INT64, output=positions)
    if positions in inputs and len(sizes_of(inputs[positions])) != 2:
        raise UnsupportedGraphError("its graph takes several positions for each token")
    for node in graph.node:
        if node.op_type == ATTENTION:
            node.input[5:7] = LoopInput.LAST, LoopInput.TOTAL
        elif node.op_type == "Gather" and node.input[1:] == [ids]:  # spares a cast to int64, which GPUs dislike
            node.input[1] = LoopInput.TOKENS
        elif node.op_type == "RotaryEmbedding" and node.domain and _only_reshapes(graph, node.input[1], positions):
            node.input[1] = positions
    own = [
        declare(LoopInput.TOKENS, INT32, 1, "sequence_length"),
        declare(LoopInput.POSITIONS, INT32, 1, "sequence_length"),
        declare(LoopInput.LAST, INT32, 1),
        declare(LoopInput.TOTAL, INT32, 1),
        declare(LoopInput.ROWS, INT32, "row_count"),
    ]
    set_all(graph.input, [*own, *(value for value in graph.input if value.name not in (ids, positions))])
    set_all(graph.node, [*op.made, *graph.node])
    prune(graph)


def _only_reshapes(graph: onnx.GraphProto, name: str, source: str) -> bool:
    """Return whether the tensor `name` is `source` after one Reshape, with which older graphs drop a batch size."""
    return name != source and any(
        node.op_type == "Reshape" and node.input[0] == source for node in graph.node if name in node.output
    )


def _fix_mask(graph: onnx.GraphProto, mask: str, context: int) -> None:
    """Make the mask a constant of the context's length, if the graph still reads its shape.

    Phi's graphs choose between two position encodings by that shape. The whole chat then uses the one for its context,
    so the cache never has to be computed again half-way.
    """
    if (declared := next((value for value in graph.input if value.name == mask), None)) is None:
        return
    if any(mask in reads(node) and node.op_type != "Shape" for node in graph.node):
        raise UnsupportedGraphError("its graph reads the attention mask outside the attention")
    Nodes(graph, "").constant(mask, np.ones((1, context), dtype_of(declared)))
    graph.input.remove(declared)
