"""Small tools for changing an ONNX graph in place.

They edit the protobuf directly, because they run before the first reply, and importing onnx-ir would delay that.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engine.models import weights
from engine.shared_types import StoredTensor

INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT


class Nodes:
    """Collects new nodes for a graph. Calling it adds one, and returns the name of its output."""

    def __init__(self, graph: onnx.GraphProto, stem: str) -> None:
        self.made: list[onnx.NodeProto] = []
        self._graph, self._stem = graph, stem

    def __call__(self, kind: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        return self.several(kind, [output or f"{self._name(kind)}/output"], *operands, **attributes)[0]

    def several(self, kind: str, outputs: list[str], *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with these outputs. An operand that is not a name becomes a constant, and a list one of int64."""
        name = self._name(kind)
        inputs = [x if isinstance(x, str) else self.constant(f"{name}/{at}", x) for at, x in enumerate(operands)]
        self.made.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs

    def constant(self, name: str, value: Any) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _name(self, kind: str) -> str:
        return f"{self._stem}/{len(self.made)}/{kind}"


def declare(name: str, kind: int, *shape: int | str) -> onnx.ValueInfoProto:
    """Return the declaration of a graph's input or output."""
    return helper.make_tensor_value_info(name, kind, shape)


def integers(*values: int) -> Any:
    return np.array(values, np.int32)


def floats(*values: float) -> Any:
    return np.array(values, np.float32)


def new_model(inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """Return a model that has no nodes yet."""
    graph = helper.make_graph([], "dmlchat", inputs, outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 14)])


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def set_all(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated field, such as a graph's nodes, to items that may be its own."""
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)


def dtype_of(value: onnx.ValueInfoProto) -> str:
    """Return numpy's name for the type of a graph's input or output."""
    return str(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name)


def dtype_of_tensor(tensor: onnx.TensorProto) -> str:
    return str(helper.tensor_dtype_to_np_dtype(tensor.data_type).name)


def sizes_of(value: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of a graph's input or output, with 0 for each size that is not fixed."""
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]


def stored_tensor(tensor: onnx.TensorProto) -> StoredTensor:
    """Return where a worker finds the values of an external tensor."""
    place, dtype = weights.place_of(tensor), dtype_of_tensor(tensor)
    return StoredTensor(tensor.name, dtype, [*tensor.dims], place["location"], int(place.get("offset", 0)))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that a node reads, with those that the branches of an If read."""
    yield from filter(None, node.input)
    for graph in weights.subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def is_plain_product(node: onnx.NodeProto, stored: Container[str]) -> bool:
    """Return whether a node is a MatMulNBits whose only weights are codes and scales that are among `stored`."""
    return node.op_type == "MatMulNBits" and not any(node.input[3:]) and all(name in stored for name in node.input[1:3])


def prune(graph: onnx.GraphProto) -> None:
    """Remove the nodes, inputs and constants that no output needs."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(reads(node))
            kept.append(node)
    set_all(graph.node, reversed(kept))
    set_all(graph.input, [value for value in graph.input if value.name in needed])
    set_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed])
    del graph.value_info[:]
