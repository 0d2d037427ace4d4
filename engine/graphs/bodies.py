"""Put the nodes inside an If or a Loop in its place, so that a search of the graph can tell them apart."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from engine.graphs.graph import Graph
from engine.models.weights import subgraphs

MOST_ROUNDS = 32  # of a Loop
FIRST_INPUT = "probe/first input"


def first_input_of(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return a node that copies this one's first input to FIRST_INPUT. A Loop may have none."""
    return [helper.make_node("Identity", [name], [FIRST_INPUT]) for name in node.input[:1] if name]


def opened(graph: Graph, index: int, decider: NDArray[Any] | None) -> Iterator[Graph]:
    """Yield graphs that end with the inside of the node at `index`, in its place. The likeliest comes first.

    `decider` is the value of the node's first input if it could be computed: an If's condition, or a Loop's count.
    """
    node = graph.nodes[index]
    bodies = {attribute.name: attribute.g for attribute in node.attribute}
    first = None if decider is None else decider.ravel()[0]
    if node.op_type == "If":  # the other branch is compiled too, and can fail in that
        for name in ("then_branch", "else_branch")[:: 1 if first is None or first else -1]:
            yield _ending_with(graph, index, [bodies[name]])
    elif node.op_type == "Loop":
        rounds = MOST_ROUNDS if first is None else min(int(first), MOST_ROUNDS)
        for count in dict.fromkeys((1, max(1, rounds))):
            yield _ending_with(graph, index, list(_rounds(node, bodies["body"], count)))


def _ending_with(graph: Graph, index: int, bodies: list[onnx.GraphProto]) -> Graph:
    copy = graph.with_nodes([*graph.nodes[:index], *(node for body in bodies for node in body.node)])
    copy.model.graph.initializer.extend(tensor for body in bodies for tensor in body.initializer)
    made = {name for body in bodies for node in body.node for name in node.output}
    results = [value.name for body in bodies for value in body.output if value.name in made]
    return copy.head(len(copy.nodes), list(dict.fromkeys(results)) or None)


def _rounds(loop: onnx.NodeProto, body: onnx.GraphProto, count: int) -> Iterator[onnx.GraphProto]:
    """Yield a copy of a Loop's body for each round, which takes what the round before it gave."""
    own = {name for node in body.node for name in node.output if name} | {tensor.name for tensor in body.initializer}
    carried = list(loop.input[2:])
    for number in range(count):
        suffix, copy = f" in round {number + 1}" if number else "", onnx.GraphProto()
        copy.CopyFrom(body)
        counters = [f"{value.name} of round {number + 1}" for value in body.input[:2]]
        taken = dict(zip((value.name for value in body.input), [*counters, *carried], strict=False))
        _rename(copy, {name: name + suffix for name in own} | taken, suffix)
        for name, value in zip(counters, (np.int64(number), np.True_), strict=False):
            constant = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))
            copy.node.insert(0, constant)
        carried = [value.name for value in copy.output[1 : 1 + len(carried)]]
        yield copy


def _rename(graph: onnx.GraphProto, names: dict[str, str], suffix: str) -> None:
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.name = node.name and node.name + suffix
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        for inner in subgraphs(node):
            _rename(inner, names, suffix)
