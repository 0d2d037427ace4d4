"""Make copies of a graph that compute the same result in another way. They share the original's weight files."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engine.graphs.graph import Graph, reads
from engine.models.graph_facts import attributes
from engine.models.weights import subgraphs
from engine.providers.directml import HIGHEST_MATMUL_RANK

FUSED_NORMS = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16
_MOST_SETTINGS = 8  # a tensor with no more values is taken for a setting, such as the scales of a Resize
_AXES_ARE_AN_INPUT_FROM_OPSET = 18
_DEFAULT_EPSILON = {"SimplifiedLayerNormalization": 1e-5, "SkipSimplifiedLayerNormalization": 1e-12}


class _Nodes:
    """Collects the nodes of a rewritten graph. New ones are named after `stem`, the node that they replace."""

    def __init__(self) -> None:
        self.made: list[onnx.NodeProto] = []
        self.stem = ""

    def op(self, kind: str, *inputs: str, output: str = "", **options: Any) -> str:
        name = f"{self.stem}/{kind}_{len(self.made)}"
        self.made.append(helper.make_node(kind, inputs, [output or name], name, **options))
        return output or name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, dtype)))


def widened(graph: Graph) -> Graph:
    """Return a copy of the graph that computes in fp32 wherever the original uses fp16."""
    copy = graph.with_nodes(list(graph.nodes))
    _widen(copy.model.graph)
    return copy


def _widen(graph: onnx.GraphProto) -> None:
    """Change a graph to fp32 in place. Its weights stay fp16 on the disk, and each gets a Cast node."""
    halves = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT16]
    casts = [helper.make_node("Cast", [f"{t.name}/fp16"], [t.name], to=TensorProto.FLOAT) for t in halves]
    names = {tensor.name for tensor in halves}
    for index in reversed([index for index, value in enumerate(graph.input) if value.name in names]):
        del graph.input[index]
    for tensor in halves:
        tensor.name += "/fp16"
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16 and not attribute.t.external_data:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
        for inner in subgraphs(node):
            _widen(inner)
    for cast in reversed(casts):
        graph.node.insert(0, cast)


def with_shape_outputs(graph: Graph) -> Graph:
    """Return a copy of the graph whose outputs are the shapes of each MatMul's operands, named OPERAND/shape."""
    operands = dict.fromkeys(name for node in graph.nodes if node.op_type == "MatMul" for name in node.input)
    shape_nodes = [helper.make_node("Shape", [name], [f"{name}/shape"]) for name in operands]
    extended = graph.with_nodes([*graph.nodes, *shape_nodes])
    return extended.head(len(extended.nodes), [node.output[0] for node in shape_nodes])


def with_weights_as_inputs(graph: Graph) -> Graph:
    """Return a copy of the graph that takes its floating-point weights as inputs, and so reveals nothing of them."""
    copy = graph.with_nodes(list(graph.nodes))
    stored = copy.model.graph.initializer
    for index in reversed(range(len(stored))):
        if (tensor := stored[index]).data_type in _FLOATS and math.prod(tensor.dims) > _MOST_SETTINGS:
            copy.model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del stored[index]
    return copy


def with_flat_matmuls(graph: Graph, ranks: Mapping[str, int]) -> tuple[Graph, int]:
    """Return a copy of the graph with no MatMul above DirectML's rank limit, and how many had to be rewritten.

    Each such MatMul has its batch dimensions merged into one. `ranks` gives the rank of every MatMul's operands. The
    shapes are worked out inside the graph, so free dimensions stay free.
    """
    nodes, count = _Nodes(), 0
    for node in graph.nodes:
        if node.op_type == "MatMul" and max(ranks[name] for name in node.input) > HIGHEST_MATMUL_RANK:
            nodes.stem, count = node.name or node.output[0], count + 1
            _flat_matmul(nodes, node, [ranks[name] for name in node.input])
        else:
            nodes.made.append(node)
    return graph.with_nodes(nodes.made), count


def _flat_matmul(nodes: _Nodes, node: onnx.NodeProto, ranks: list[int]) -> None:
    """Add nodes that reshape the operands to at most three dimensions, multiply them, and reshape the result back."""
    shapes = [nodes.op("Shape", name) for name in node.input]

    def dimensions(side: int, *axes: int) -> str:
        return nodes.op("Gather", shapes[side], nodes.constant(axes), axis=0)

    def batch_of(side: int) -> str:
        own = dimensions(side, *range(ranks[side] - 2))
        padding = max(ranks) - ranks[side]
        return nodes.op("Concat", nodes.constant([1] * padding), own, axis=0) if padding else own

    batched = [side for side in (0, 1) if ranks[side] > 2]
    batch = batch_of(batched[0])
    if len(batched) == 2:
        batch = nodes.op("Where", nodes.op("Equal", batch, nodes.constant([1])), batch_of(1), batch)
    operands = list(node.input)
    for side in batched:
        matrix = dimensions(side, ranks[side] - 2, ranks[side] - 1)
        if len(batched) == 2:  # merging would lose a broadcast
            operands[side] = nodes.op("Expand", operands[side], nodes.op("Concat", batch, matrix, axis=0))
        operands[side] = nodes.op("Reshape", operands[side], nodes.op("Concat", nodes.constant([-1]), matrix, axis=0))
    # A vector on either side has no dimension in the product.
    kept = [dimensions(side, ranks[side] - 2 + side) for side in (0, 1) if ranks[side] > 1]
    nodes.op("Reshape", nodes.op("MatMul", *operands), nodes.op("Concat", batch, *kept, axis=0), output=node.output[0])


def with_spelled_out_norms(graph: Graph) -> tuple[Graph, int]:
    """Return a copy of the graph with its fused fp16 RMS norms replaced, and how many there were.

    Each norm, and the residual sum that runs from one norm to the next, is computed by plain operators in fp32, where
    the squares of large activations do not overflow.
    """
    halves = {tensor.name for tensor in graph.model.graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    nodes, wide, count = _Nodes(), dict[str, str](), 0
    for node in graph.nodes:
        is_fp16_norm = node.op_type in FUSED_NORMS and not halves.isdisjoint(node.input[1:])
        if is_fp16_norm and attributes(node).get("axis", -1) == -1 and not any(node.output[1:3]):
            nodes.stem, count = node.name or node.output[0], count + 1
            _spell_out(nodes, node, wide, graph.opset)
        else:
            nodes.made.append(node)
    used = {name for node in nodes.made for name in reads(node)} | {value.name for value in graph.model.graph.output}
    return graph.with_nodes([n for n in nodes.made if n.output[0] in used or n.output[0] not in wide]), count


def _spell_out(nodes: _Nodes, node: onnx.NodeProto, wide: dict[str, str], opset: int) -> None:
    """Add the fp32 nodes that replace one fused norm.

    `wide` maps the name of each fp16 residual sum to that of its fp32 form. This norm's own sum is added to it.
    """
    x, *rest = (wide.get(name) or nodes.op("Cast", name, to=TensorProto.FLOAT) for name in node.input if name)
    gain = rest.pop(1 if node.op_type.startswith("Skip") else 0)
    for addend in rest:  # the skip connection, and a bias if there is one
        x = nodes.op("Add", x, addend)
    if any(node.output[3:]):
        wide[node.output[3]] = x
        nodes.op("Cast", x, output=node.output[3], to=TensorProto.FLOAT16)
    square = nodes.op("Mul", x, x)  # with Pow, the optimiser would fuse these nodes into a norm again
    if opset >= _AXES_ARE_AN_INPUT_FROM_OPSET:
        mean = nodes.op("ReduceMean", square, nodes.constant([-1]))
    else:
        mean = nodes.op("ReduceMean", square, axes=[-1])
    epsilon = nodes.constant([attributes(node).get("epsilon", _DEFAULT_EPSILON[node.op_type])], np.float32)
    normalised = nodes.op("Div", x, nodes.op("Sqrt", nodes.op("Add", mean, epsilon)))
    nodes.op("Cast", nodes.op("Mul", normalised, gain), output=node.output[0], to=TensorProto.FLOAT16)
