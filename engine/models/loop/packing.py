"""Spare WebGPU one of the eight dispatches that a layer takes for each token.

The provider has one kernel for a norm with the three products that follow it (Q, K and V), and one that rotates Q and
K and stores K and V. The first puts out three tensors and the second needs them packed into one, so the runtime never
uses both. Here the first gets all three weights as its Q, and a placeholder as its K and V.
"""

from collections import Counter

import numpy as np
import onnx

from engine.models.graph_facts import attributes
from engine.models.loop.decoder import ATTENTION
from engine.models.loop.editing import Nodes, dtype_of_tensor, is_plain_product, prune, reads, set_all
from engine.models.names import MICROSOFT

_NORMS = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
_BITS, _BLOCK = 4, 32  # the kernel has no other form
_PLACEHOLDER_ROWS = 1  # the kernel refuses none, and 64 lose half of the gain


def pack_attention_inputs(graph: onnx.GraphProto) -> None:
    """Rewrite each layer that has the plain form. One with a bias or a LoRA branch on Q, K or V stays as it is."""
    producers = {name: node for node in graph.node for name in node.output}
    uses = Counter(name for node in graph.node for name in reads(node))
    stored = {tensor.name: tensor for tensor in graph.initializer}
    op, replaced = Nodes(graph, "/packed"), dict[str, list[onnx.NodeProto]]()
    for attention in (node for node in graph.node if node.op_type == ATTENTION):
        products = [producers[name] for name in attention.input[:3] if name in producers and uses[name] == 1]
        if len(products) < 3 or not all(_suits_kernel(node, stored) for node in products):
            continue
        norm = producers.get(products[0].input[0])
        if norm is None or uses[norm.output[0]] != 3 or any(node.input[0] != norm.output[0] for node in products):
            continue
        if _is_plain_norm(norm) and attributes(attention).get("do_rotary") and not any(attention.input[9:]):
            start = len(op.made)
            attention.input[:3] = _packed(op, norm, products, stored), "", ""
            replaced |= {norm.output[0]: op.made[start:]} | {node.output[0]: [] for node in products}
    set_all(graph.node, [new for node in graph.node for new in replaced.get(node.output[0], [node])])
    prune(graph)


def _suits_kernel(node: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    if not is_plain_product(node, stored):
        return False
    given = attributes(node)
    return (given.get("bits", _BITS), given["block_size"], given["K"] % _BLOCK) == (_BITS, _BLOCK, 0)


def _is_plain_norm(node: onnx.NodeProto) -> bool:
    has_more = any(node.input[3:]) or any(node.output[1:3])
    return node.op_type in _NORMS and not has_more and attributes(node).get("axis", -1) == -1


def _packed(
    op: Nodes, norm: onnx.NodeProto, products: list[onnx.NodeProto], stored: dict[str, onnx.TensorProto]
) -> str:
    """Add the node that replaces a norm and its three products. The runtime joins their weights as it loads them."""
    given, is_skip = attributes(products[0]), norm.op_type.startswith("Skip")
    blocks = given["K"] // _BLOCK
    codes, scales = (op("Concat", *(node.input[at] for node in products), axis=0) for at in (1, 2))
    no_codes = np.zeros((_PLACEHOLDER_ROWS, blocks, _BLOCK * _BITS // 8), np.uint8)
    no_scales = np.zeros((_PLACEHOLDER_ROWS, blocks), dtype_of_tensor(stored[products[0].input[2]]))
    operands = norm.input[:3] if is_skip else (norm.input[0], "", norm.input[1])
    return op.several(
        "MatMulNBitsQkv",
        [*(node.output[0] for node in products), *filter(None, norm.output[3:])],
        *(*operands, codes, scales, "", no_codes, no_scales, "", no_codes, no_scales),
        domain=MICROSOFT,
        K=given["K"],
        Nq=sum(attributes(node)["N"] for node in products),
        Nkv=_PLACEHOLDER_ROWS,
        bits=_BITS,
        block_size=_BLOCK,
        accuracy_level=given.get("accuracy_level", 0),
        epsilon=attributes(norm)["epsilon"],
    )[0]
