"""Write the gated delta rule (LinearAttention) in standard operators, for a runtime that lacks that operator.

For each token, the state S decays, and is then corrected so that it maps the token's key to its value:
S = exp(decay) S, then S += kᵀ beta (v - k S), and the result is q S.
"""

import numpy as np
import onnx

from engine.models.graph_facts import attributes
from engine.models.loop.editing import Nodes, floats, integers, set_all
from engine.shared_types import LoopInput

_OPERATOR = "LinearAttention"


def spell_out_delta_rule(graph: onnx.GraphProto, most_tokens: int) -> None:
    """Replace each such node with nodes for up to `most_tokens`, which is a power of two."""
    if not any(node.op_type == _OPERATOR for node in graph.node):
        return
    op = Nodes(graph, "/delta")
    masks = _masks(op, most_tokens) if most_tokens > 1 else []
    states = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    for node in graph.node:
        if node.op_type != _OPERATOR:
            op.made.append(node)
            continue
        state, heads = node.input[3], states[node.input[3]][1].dim_value
        q, k, v, decay, beta = (
            op("Transpose", op("Reshape", x, [0, 0, heads, -1]), perm=[0, 2, 1, 3]) for x in node.input if x != state
        )
        q = op("Mul", q, floats(attributes(node)["scale"]))
        y = (_chunk if masks else _step)(op, q, k, v, decay, beta, state, node.output[1], masks)
        op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1], output=node.output[0])
    set_all(graph.node, op.made)


def _turned(op: Nodes, x: str) -> str:
    return op("Transpose", x, perm=[0, 1, 3, 2])


def _step(op: Nodes, q: str, k: str, v: str, decay: str, beta: str, state: str, after: str, _: list[str]) -> str:
    state = op("Mul", state, op("Exp", decay))
    correction = op("Mul", op("Sub", v, op("MatMul", k, state)), beta)
    return op("MatMul", q, op("Add", state, op("Mul", _turned(op, k), correction), output=after))


def _chunk(op: Nodes, q: str, k: str, v: str, decay: str, beta: str, state: str, after: str, masks: list[str]) -> str:
    """Each token's correction depends on the earlier ones', which makes a triangular system of equations.

    Its matrix is inverted in blocks that double. Summing its powers would be shorter, but overflows on repeated keys.
    """
    identity, lower, *corners = masks
    so_far = op("MatMul", lower, decay)
    between = op("Mul", op("Exp", op("Mul", op("Sub", so_far, _turned(op, so_far)), lower)), lower)
    keys = _turned(op, k)
    coupling = op("Mul", op("Mul", op("MatMul", k, keys), between), beta)
    inverse = op("Sub", identity, op("Mul", coupling, corners[0]))
    for corner in corners[1:]:
        inverse = op("Sub", inverse, op("MatMul", op("MatMul", inverse, op("Mul", coupling, corner)), inverse))
    # One product serves keys and queries, so that the state is not read again after its successor has been written.
    faded, both = op("Exp", so_far), op("MatMul", op("Concat", k, q, axis=2), state)
    by_key, by_query = op.several("Split", [f"{both}/keys", f"{both}/queries"], both, axis=2)
    corrections = op("MatMul", inverse, op("Mul", op("Sub", v, op("Mul", by_key, faded)), beta))
    total = op("ReduceSum", decay, [2])
    added = op("MatMul", _turned(op, op("Mul", k, op("Exp", op("Sub", total, so_far)))), corrections)
    op("Add", op("Mul", state, op("Exp", total)), added, output=after)
    return op("Add", op("Mul", by_query, faded), op("MatMul", op("Mul", op("MatMul", q, keys), between), corrections))


def _masks(op: Nodes, most_tokens: int) -> list[str]:
    """Return the identity, the lower triangle, and for each size of block the corners that join two such blocks."""
    rows, columns = np.indices((most_tokens, most_tokens))
    levels = np.where(rows >= columns, np.frexp(rows ^ columns)[1], -1).astype(np.float32)  # the highest unequal bit
    positions = op("Reshape", LoopInput.POSITIONS, [-1])
    offsets = op("Sub", positions, op("Gather", positions, integers(0)))
    own = op("Gather", op("Gather", levels, offsets), offsets, axis=1)
    conditions = [op("Equal", own, floats(level)) for level in range(most_tokens.bit_length())]
    conditions.insert(1, op("Greater", own, floats(-1)))
    return [op("Where", condition, floats(1), floats(0)) for condition in conditions]
