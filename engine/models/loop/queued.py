"""The graphs of the WebGPU loop: the model, and two small ones that choose the next token on the GPU.

A chooser reads the logits and the state of a step, and overwrites that state with the next step's. So many steps can
be queued without a download between them.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from engine.models.loop.decoder import Decoder
from engine.models.loop.editing import FLOAT, INT32, Nodes, declare, floats, integers, new_model, prune
from engine.models.loop.packing import pack_attention_inputs
from engine.models.loop.plain_attention import keep_for_cache, spell_out, window_of
from engine.models.loop.state import take_state
from engine.shared_types import DRAW_SETTINGS, MOST_DRAWN_FROM, STATE, STATE_HEADER

_ONE_PASS_SORT = 2048  # the provider sorts up to this many values in one dispatch, and more in over a hundred
_GROUP = _ONE_PASS_SORT // MOST_DRAWN_FROM
_LOWEST = -1e30


def queued_graphs(model: onnx.ModelProto, decoder: Decoder, context: int) -> dict[str, onnx.ModelProto]:
    # In a captured graph the text's length stays on the GPU, and the provider then ignores every sliding window.
    spell_out(model.graph, decoder, context, lambda node: bool(window_of(node, context)), keep_for_cache)
    pack_attention_inputs(model.graph)
    take_state(model.graph)
    return {"model": model, **choosers(decoder)}


def choosers(decoder: Decoder) -> dict[str, onnx.ModelProto]:
    return {"greedy": _chooser(decoder, _likeliest), "sampling": _chooser(decoder, _draw)}


def _chooser(decoder: Decoder, choose: Callable[[Nodes, str, int], str]) -> onnx.ModelProto:
    size, kind = STATE_HEADER + 2, helper.np_dtype_to_tensor_dtype(np.dtype(decoder.logits_dtype))
    inputs = [declare("logits", kind, 1, 1, decoder.vocabulary), declare(STATE, INT32, size)]
    model = new_model([*inputs, declare("draws", FLOAT, "draw_count")], [declare("next", INT32, size)])
    op = Nodes(model.graph, "/choose")
    token = choose(op, op("Cast", "logits", to=FLOAT), decoder.vocabulary)
    advanced = op("Add", STATE, integers(1, 1, *[0] * (size - 3), 1))  # both lengths, and the position
    order = [0, 1, 2, *range(4, STATE_HEADER), size, size, size - 1]  # the token joins the latest ones, and is fed
    op("Gather", op("Concat", advanced, token, axis=0), integers(*order), output="next")
    model.graph.node.extend(op.made)
    prune(model.graph)
    return model


def _likeliest(op: Nodes, logits: str, vocabulary: int) -> str:
    """Two maxima stand in for ArgMax, which is slow. If no logit is a number, the token is past the vocabulary."""
    logits = op("Reshape", logits, [-1])
    is_best = op("GreaterOrEqual", logits, _largest(op, logits, vocabulary))
    score = op("Where", is_best, np.arange(vocabulary, 0, -1, dtype=np.float32), floats(0))
    return op("Cast", op("Sub", floats(vocabulary), _largest(op, score, vocabulary)), to=INT32)


def _largest(op: Nodes, values: str, count: int) -> str:
    """Return the maximum of a vector, in two passes if it can be cut into rows: one pass uses a single workgroup."""
    if (rows := math.gcd(count, 128)) > 1:
        values = op("ReduceMax", op("Reshape", values, [rows, -1]), axes=[1], keepdims=0)
    return op("ReduceMax", values, axes=[0])


def _draw(op: Nodes, logits: str, vocabulary: int) -> str:
    """Draw by top-k and top-p, as engine.worker.sampling does, with the random number that `draws` has for this step.

    If the logits are not numbers, the token is past the vocabulary.
    """
    best, tokens = _top(op, op("Reshape", logits, [-1]), vocabulary)
    count = min(MOST_DRAWN_FROM, vocabulary)
    temperature, top_p = (op("Gather", "draws", integers(index)) for index in range(2))
    beyond_top_k = op("Slice", "draws", [2], [2 + count])
    shares = op("CumSum", op("Softmax", op("Add", op("Div", best, temperature), beyond_top_k)), np.array(0))

    def first_to_reach(limit: str) -> str:
        below = op("Where", op("Less", shares, limit), floats(*[1] * (count - 1), 0), floats(0))
        return op("Cast", op("ReduceSum", below, [0]), to=INT32)

    step = op("Add", op("Gather", STATE, integers(1)), integers(DRAW_SETTINGS))
    rank = first_to_reach(op("Mul", op("Gather", shares, first_to_reach(top_p)), op("Gather", "draws", step)))
    is_sound = op("Greater", op("Gather", shares, integers(count - 1)), floats(0.5))
    return op("Where", is_sound, op("Gather", tokens, rank), integers(vocabulary))


def _top(op: Nodes, values: str, count: int) -> tuple[str, str]:
    """Return the largest of `count` values in falling order, and their indices.

    The largest values all lie in the groups whose own maxima are largest, so only those groups are sorted.
    """
    if count <= _ONE_PASS_SORT:
        best, at = op.several("TopK", [f"{values}/best", f"{values}/at"], values, [min(MOST_DRAWN_FROM, count)])
        return best, op("Cast", at, to=INT32)
    group_count = math.ceil(count / _GROUP)
    if spare := group_count * _GROUP - count:
        values = op("Concat", values, floats(*[_LOWEST] * spare), axis=0)
    groups = op("Reshape", values, [group_count, _GROUP])
    _, chosen = _top(op, op("ReduceMax", groups, axes=[1], keepdims=0), group_count)
    indices = np.arange(group_count * _GROUP, dtype=np.int32).reshape(-1, _GROUP)
    best, at = _top(op, op("Reshape", op("Gather", groups, chosen), [-1]), _ONE_PASS_SORT)
    return best, op("Gather", op("Reshape", op("Gather", indices, chosen), [-1]), at)
