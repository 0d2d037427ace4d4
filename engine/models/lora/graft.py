"""Make a copy of a model's graph with LoRA branches. It refers to the model's own weights, and copies none.

A branch adds (xA)B to the result of one projection. This module and engine.models.last_token edit the protobuf
directly, because they run before the first reply, and importing onnx-ir would delay that by half a second.
"""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from engine.models import weights
from engine.models.folder import GenaiFolder
from engine.models.graph_facts import graph_files, load_graph
from engine.models.lora.base_model import Base, Slot, zero_pair
from engine.models.lora.matrices import Place
from engine.models.names import WITH_MEANS

_WORTH_SHARING_BYTES = 4096  # a smaller tensor is copied into the new graph


def with_inputs(folder: GenaiFolder, base: Base, places: Iterable[Place], default_rank: int) -> onnx.ModelProto:
    """Return a graph with a branch at each of `places`, whose A and B are inputs that an adapter can set at run time.

    They take any rank, and default to zeros of `default_rank`, so the model answers as before until an adapter is
    activated.
    """
    model = _with_branches(folder, base, places)
    for place in places:
        slot, rank = base.slots[place], f"rank_{place.layer}_{place.module}"
        kind = helper.np_dtype_to_tensor_dtype(slot.dtype)
        shapes: list[list[int | str]] = [[slot.inputs, rank], [rank, slot.outputs]]
        for name, shape, default in zip(slot.names, shapes, zero_pair(slot, default_rank), strict=True):
            model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
            model.graph.initializer.append(numpy_helper.from_array(default, name))
    return model


def with_constants(
    folder: GenaiFolder, base: Base, places: Iterable[Place], tensors: dict[str, Any]
) -> onnx.ModelProto:
    """Return a graph that has an adapter's `tensors` built in, for a runtime that cannot switch adapters."""
    model = _with_branches(folder, base, [] if base.has_inputs else places)
    lists: list[Any] = [model.graph.input, model.graph.initializer]
    for values in lists:
        for index in reversed([index for index, value in enumerate(values) if value.name in tensors]):
            del values[index]
    model.graph.initializer.extend(numpy_helper.from_array(matrix, name) for name, matrix in tensors.items())
    return model


def weights_folder(folder: GenaiFolder) -> Path:
    """Return the folder that the locations of the weights are relative to, in any graph that this module makes."""
    return weights.real_folder(graph_files(folder.graph_path).sizes, folder.graph_path, folder.path)


def sharing_weights(folder: GenaiFolder) -> onnx.ModelProto:
    """Return a copy of the model's graph that can be saved elsewhere, and still uses the weights where they are."""
    model, own = load_graph(folder.graph_path), folder.graph_path.resolve()
    if own.is_relative_to(root := weights.follow_links(model, folder.graph_path, folder.path)):
        _point_into(own, own.relative_to(root).as_posix(), model.graph)
    return model


def _with_branches(folder: GenaiFolder, base: Base, places: Iterable[Place]) -> onnx.ModelProto:
    model = sharing_weights(folder)
    slots = {base.slots[place].node: base.slots[place] for place in places}
    nodes = []
    for index, node in enumerate(model.graph.node):
        nodes += [node, *(_branch(node, slots[index]) if index in slots else [])]
    rebuilt = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(rebuilt.node)
    return model


def _branch(node: onnx.NodeProto, slot: Slot) -> list[onnx.NodeProto]:
    """Return the nodes that add (xA)B to a projection. `node` gives up its output's name to their sum."""
    stem, result = f"{node.output[0]}/lora", node.output[0]
    node.output[0] = f"{stem}/base"
    return [
        helper.make_node(
            "MatMul", [node.input[0].partition(WITH_MEANS)[0], slot.names[0]], [f"{stem}/down"], f"{stem}/A"
        ),
        helper.make_node("MatMul", [f"{stem}/down", slot.names[1]], [f"{stem}/up"], f"{stem}/B"),
        helper.make_node("Add", [f"{stem}/base", f"{stem}/up"], [result], f"{stem}/Add"),
    ]


def _point_into(own: Path, location: str, graph: onnx.GraphProto) -> None:
    """Turn each large tensor inside the .onnx file `own` into an external one that points at its bytes there."""
    with own.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = 0
        for tensor in graph.initializer:
            if len(data := tensor.raw_data) >= _WORTH_SHARING_BYTES:
                offset = content.find(data, offset)
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in ("location", location), ("offset", offset), ("length", len(data)):
                    tensor.external_data.add(key=key, value=str(value))
