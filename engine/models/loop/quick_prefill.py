"""A second graph for the CPU, which reads prompts with plain 8-bit products in place of MatMulNBits.

Those products have the runtime's fastest kernels (VNNI and AMX), but allow only one scale for each token and each
output. A few outliers would then drown the other values, so both sides are first rotated, which spreads the outliers
and leaves the product unchanged. The worker makes the rotated weights when it loads the model.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from engine.models import weights
from engine.models.graph_facts import attributes
from engine.models.loop.editing import (
    Nodes,
    copy_of,
    declare,
    floats,
    is_plain_product,
    new_model,
    prune,
    set_all,
    stored_tensor,
)
from engine.models.names import MICROSOFT
from engine.shared_types import ROTATION, ROTATION_SIZE, LoopInput, RotatedWeight

_MIDDLE, _STEP = np.uint8(128), np.float32(1 / 127)


def quick_prefill_graphs(model: onnx.ModelProto) -> tuple[dict[str, onnx.ModelProto], list[RotatedWeight]]:
    """Return the graphs "chunk" and "saturation", and the weights that the first needs. Both are empty if none fits."""
    chunk = copy_of(model)
    graph, op = chunk.graph, Nodes(chunk.graph, "/quick")
    stored = {tensor.name: tensor for tensor in model.graph.initializer if weights.place_of(tensor)}
    last_rows = {node.output[0] for node in graph.node if node.input[1:] == [LoopInput.ROWS]}
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    quantised: dict[str, tuple[str, str]] = {}
    rotated: list[RotatedWeight] = []
    for node in graph.node:
        if not _fits(node, stored) or node.input[0] in last_rows:
            op.made.append(node)
            continue
        given, name = attributes(node), f"/quick/weight/{len(rotated)}"
        rotated.append(RotatedWeight(name, given["bits"], *(stored_tensor(stored[each]) for each in node.input[1:3])))
        graph.initializer.append(_from_the_worker(name, TensorProto.INT8, given["K"], given["N"]))
        graph.initializer.append(_from_the_worker(f"{name}/scales", TensorProto.FLOAT, given["N"]))
        if node.input[0] not in quantised:
            quantised[node.input[0]] = _quantise(op, node.input[0], given["K"], opset)
        codes, largest = quantised[node.input[0]]
        product = op("MatMulIntegerToFloat", codes, name, _STEP, f"{name}/scales", _MIDDLE, domain=MICROSOFT)
        op("Mul", product, largest, output=node.output[0])
    graph.initializer.append(_from_the_worker(ROTATION, TensorProto.FLOAT, ROTATION_SIZE, ROTATION_SIZE))
    set_all(graph.node, op.made)
    prune(graph)
    return {"chunk": chunk, "saturation": _saturation_test()} if rotated else {}, rotated


def _fits(node: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    """Return whether a node is a MatMulNBits of the plain kind, in fp32, with its weights in a file."""
    if not is_plain_product(node, stored):
        return False
    given = attributes(node)
    is_even = given["K"] % ROTATION_SIZE == 0 and given["K"] % given["block_size"] == 0
    return bool(is_even and given.get("bits") in (4, 8) and stored[node.input[2]].data_type == TensorProto.FLOAT)


def _quantise(op: Nodes, x: str, size: int, opset: int) -> tuple[str, str]:
    """Return the 8-bit codes of rotated activations, and each token's largest magnitude, which is their scale."""
    x = op("Reshape", op("MatMul", op("Reshape", x, [-1, ROTATION_SIZE]), ROTATION), [1, -1, size])
    highest = op("ReduceMax", op("Abs", x), [2]) if opset >= 18 else op("ReduceMax", op("Abs", x), axes=[2])
    largest = op("Add", highest, floats(1e-20))
    return op("QuantizeLinear", op("Div", x, largest), _STEP, _MIDDLE), largest


def _from_the_worker(name: str, kind: int, *shape: int) -> onnx.TensorProto:
    tensor = TensorProto(name=name, data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="supplied")
    return tensor


def _saturation_test() -> onnx.ModelProto:
    """Return a bare integer product, with which the worker learns whether this processor's sums overflow 16 bits."""
    inputs = [declare("a", TensorProto.UINT8, 32, 64), declare("b", TensorProto.INT8, 64, 32)]
    model = new_model(inputs, [declare("y", TensorProto.INT32, 32, 32)])
    model.graph.node.append(helper.make_node("MatMulInteger", ["a", "b"], ["y"]))
    return model
