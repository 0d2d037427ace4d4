"""Write GroupQueryAttention in standard operators, for what that operator cannot do on some provider.

On DirectML that is a chunk after the first. There and in WebGPU's captured graphs it is a sliding window. On any
provider it is an image whose tokens all see each other.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from engine.models.graph_facts import attributes
from engine.models.loop.decoder import ATTENTION, Cache, Decoder
from engine.models.loop.editing import FLOAT, INT32, INT64, Nodes, copy_of, declare, floats, integers, prune, set_all
from engine.models.loop.refusal import UnsupportedGraphError
from engine.models.names import SEES_WHOLE_IMAGE
from engine.shared_types import COLUMNS, LoopInput

_NEVER = 2**30  # a position that no token attends to


def window_of(node: onnx.NodeProto, context: int) -> int | None:
    """Return an attention's sliding window, if that is short enough to matter."""
    window: int = attributes(node).get("local_window_size", -1)
    return window if 0 < window < context else None


def sees_whole_images(graph: onnx.GraphProto) -> bool:
    return any(node.doc_string == SEES_WHOLE_IMAGE for node in graph.node)


def image_graph(model: onnx.ModelProto, decoder: Decoder, context: int) -> onnx.ModelProto:
    """Return a graph that reads one whole image. Its GroupQueryAttention nodes remain, but only fill the cache."""
    spell_out((copy := copy_of(model)).graph, decoder, context, lambda _: True, keep_for_cache, is_image=True)
    prune(copy.graph)
    return copy


def keep_for_cache(op: Nodes, node: onnx.NodeProto) -> None:
    """Keep an attention that was spelled out, to store its keys and values. The keys stand in for its many queries."""
    heads, output = attributes(node)["kv_num_heads"], f"{node.output[0]}/unread"
    operands, counts = [node.input[1], *node.input[1:7]], {"num_heads": heads, "kv_num_heads": heads}
    op.several(ATTENTION, [output, *node.output[1:3]], *operands, domain=node.domain, **counts)


def spell_out(
    graph: onnx.GraphProto,
    decoder: Decoder,
    context: int,
    is_chosen: Callable[[onnx.NodeProto], bool],
    store: Callable[[Nodes, onnx.NodeProto], None],
    *,
    is_image: bool = False,
) -> None:
    """Replace the chosen attentions. `store` is given each, to see to it that its keys and values reach the cache.

    A token attends to its chunk and to the cache before it: to the window, or else to the columns in the input COLUMNS.
    """
    graph.input.append(declare(COLUMNS, INT32, "window"))
    speller = _Speller(Nodes(graph, "/attention"), decoder)
    widths = {tensor.name: tensor.dims[-1] for tensor in graph.initializer if tensor.dims}
    for node in graph.node:
        if node.op_type == ATTENTION and is_chosen(node):
            speller.unfuse(node, widths)
            speller.attend(node, window_of(node, context), sees_ahead=is_image and node.doc_string == SEES_WHOLE_IMAGE)
            store(speller.op, node)
        else:
            speller.op.made.append(node)
    set_all(graph.node, speller.op.made)


def kind_of(cache: Cache) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(cache.dtype)))


class _Speller:
    def __init__(self, op: Nodes, decoder: Decoder) -> None:
        self.op, self._caches = op, {cache.past: cache for cache in decoder.caches}
        self._positions = op("Reshape", LoopInput.POSITIONS, [-1])
        self._start = op("Gather", self._positions, integers(0))
        self._columns: dict[int | None, tuple[str, str]] = {}
        self._masks: dict[object, str] = {}
        self._joined: dict[str, str] = {}

    def unfuse(self, node: onnx.NodeProto, widths: dict[str, int]) -> None:
        """Do first what an attention would do to its queries, keys and values: take them apart, and rotate them."""
        op, given, size = self.op, attributes(node), self._caches[node.input[3]].head_size
        if any(node.input[9:11]) or any(node.input[12:]) or given.get("smooth_softmax", 0) > 0:
            raise UnsupportedGraphError("its attention has both a sliding window and a bias or another rare input")
        heads = given["num_heads"], given["kv_num_heads"], given["kv_num_heads"]
        if not node.input[1]:
            parts = [f"{node.output[0]}/{part}" for part in "qkv"]
            node.input[:3] = op.several("Split", parts, node.input[0], [count * size for count in heads], axis=2)
        for at in range(2 if given.get("do_rotary") else 0):
            node.input[at] = op(
                "RotaryEmbedding",
                *(node.input[at], op("Cast", LoopInput.POSITIONS, to=INT64), *node.input[7:9]),
                domain=node.domain,
                num_heads=heads[at],
                rotary_embedding_dim=2 * widths.get(node.input[7], size // 2),
                interleaved=given.get("rotary_interleaved", 0),
            )

    def attend(self, node: onnx.NodeProto, window: int | None, *, sees_ahead: bool) -> None:
        op, given, cache = self.op, attributes(node), self._caches[node.input[3]]
        heads, size = given["num_heads"], cache.head_size
        keys, values = (self._with_past(node.input[at], self._caches[node.input[at + 2]], window) for at in (1, 2))
        # The heads that share keys go one below the other, so that the cache is not repeated for each of them.
        query = op(
            "Cast", op("Reshape", self._by_head(node.input[0], heads, size), [1, cache.heads, -1, size]), to=FLOAT
        )
        scores = op("MatMul", query, op("Transpose", op("Cast", keys, to=FLOAT), perm=[0, 1, 3, 2]))
        mask = self._mask(heads // cache.heads, window, sees_ahead)
        scores = op("Mul", scores, floats(given.get("scale") or size**-0.5))
        if cap := given.get("softcap"):
            scores = op("Mul", op("Tanh", op("Div", scores, floats(cap))), floats(cap))
        scores = op("Add", scores, mask)
        if any(node.input[11:]):  # a sink is one more score in a head's softmax, which has no value
            scores = op("Concat", scores, self._sink_column(node.input[11], cache.heads), axis=3)
            shares = op("Slice", op("Softmax", scores, axis=3), [0], [-1], [3])
        else:
            shares = op("Softmax", scores, axis=3)
        mixed = op("MatMul", op("Cast", shares, to=kind_of(cache)), values)
        mixed = op("Transpose", op("Reshape", mixed, [1, heads, -1, size]), perm=[0, 2, 1, 3])
        op("Reshape", mixed, [1, -1, heads * size], output=node.output[0])

    def _sink_column(self, sinks: str, kv_heads: int) -> str:
        op = self.op
        zero_for_each_token = op("Mul", op("Cast", self._positions, to=FLOAT), floats(0))
        by_head = op("Add", op("Reshape", op("Cast", sinks, to=FLOAT), [-1, 1]), zero_for_each_token)
        return op("Reshape", by_head, [1, kv_heads, -1, 1])

    def _by_head(self, x: str, heads: int, size: int) -> str:
        return self.op("Transpose", self.op("Reshape", x, [1, -1, heads, size]), perm=[0, 2, 1, 3])

    def _with_past(self, new: str, cache: Cache, window: int | None) -> str:
        if cache.past not in self._joined:
            past = self.op("Gather", cache.past, self._columns_for(window)[0], axis=2)
            self._joined[cache.past] = self.op("Concat", past, self._by_head(new, cache.heads, cache.head_size), axis=2)
        return self._joined[cache.past]

    def _columns_for(self, window: int | None) -> tuple[str, str]:
        """Return the cache's columns to read, and the position of each of those and of each token of the chunk."""
        if window not in self._columns:
            op, read = self.op, COLUMNS
            if window:
                wanted = op("Add", self._start, np.arange(-window, 0, dtype=np.int32))
                exists = op("Greater", wanted, integers(-1))
                read = op("Where", exists, wanted, integers(0))
            else:
                exists = op("Less", COLUMNS, self._start)
            past = op("Where", exists, read, integers(_NEVER))
            self._columns[window] = read, op("Concat", past, self._positions, axis=0)
        return self._columns[window]

    def _mask(self, sharing: int, window: int | None, sees_ahead: bool) -> str:
        if (key := (sharing, window, sees_ahead)) not in self._masks:
            op, columns = self.op, self._columns_for(window)[1]
            rows = op("Reshape", op("Add", self._positions, np.zeros((sharing, 1), np.int32)), [-1, 1])
            latest = op("Add", self._start, LoopInput.ROWS) if sees_ahead else rows
            mask = op("Where", op("Greater", columns, latest), floats(-1e30), floats(0))
            if window:
                mask = op("Where", op("Greater", columns, op("Sub", rows, integers(window))), mask, floats(-1e30))
            self._masks[key] = mask
        return self._masks[key]
