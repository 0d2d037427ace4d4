"""Find and redirect a graph's external weights, so that a copy of the graph can run from another folder.

An external tensor holds no values. It names a file (its location), and may give an offset and a length in that file.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from onnx import helper


def nodes_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of a model, with those in its functions and inside an If or a Loop."""
    holders: list[onnx.GraphProto | onnx.FunctionProto] = [*_graphs(model), *model.functions]
    for holder in holders:
        yield from holder.node


def stored(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that a model stores: initializers and attributes, dense and sparse, at any depth."""
    graphs = list(_graphs(model))
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    attributes = [each for node in nodes_of(model) for each in node.attribute]
    for attribute in *attributes, *(each for function in model.functions for each in function.attribute_proto):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        sparse += [*attribute.sparse_tensors, *([attribute.sparse_tensor] * attribute.HasField("sparse_tensor"))]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that are nested in a node, such as the branches of an If or the body of a Loop."""
    return _graphs_in(node.attribute)


def place_of(tensor: onnx.TensorProto) -> dict[str, str]:
    """Return an external tensor's "location", with its "offset" and "length" if it gives them.

    The result is empty for a tensor whose values are inside the graph's own file.
    """
    entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
    return entries and {"location": "", **entries}


def end_of(tensor: onnx.TensorProto) -> int:
    """Return where an external tensor ends in its file. Raises ValueError if its offset or length is no such number."""
    place = place_of(tensor)
    numbers = int(place.get("offset", 0)), int(place.get("length", 0)) or _least_bytes(tensor)
    if min(numbers) < 0:
        raise ValueError("a negative offset or length")
    return sum(numbers)


def files_of(model: onnx.ModelProto) -> set[str]:
    """Return the locations of all the files that hold a model's external weights."""
    return {_text(entry.value) for tensor in stored(model) for entry in tensor.external_data if entry.key == "location"}


def relocate(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Change the locations of a model's external weights in place. `names` maps old locations to new ones."""
    for tensor in stored(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names.get(entry.value, entry.value)


def real_folder(locations: Iterable[str], path: Path, home: Path) -> Path:
    """Return a folder that holds the weights of the graph at `path` once links are followed: `home`, or the nearest.

    In Hugging Face's cache the weights are behind symbolic links, which the runtime follows only for a graph that it
    read from that same folder.
    """
    files = [(path.parent / name).resolve() for name in locations] or [path.resolve()]
    folders = home.resolve(), *files[0].parents
    return next((folder for folder in folders if all(file.is_relative_to(folder) for file in files)), folders[0])


def follow_links(model: onnx.ModelProto, path: Path, home: Path) -> Path:
    """Point a model's locations at the real files, relative to its `real_folder`, and return that folder.

    This takes the locations out of the runtime's own check, so engine.models.hazards must have passed them.
    """
    real = {name: (path.parent / name).resolve() for name in files_of(model)}
    folder = real_folder(real, path, home)
    inside = {name: file for name, file in real.items() if file.is_relative_to(folder)}
    relocate(model, {name: file.relative_to(folder).as_posix() for name, file in inside.items()})
    return folder


def _graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    waiting = [model.graph, *(graph for info in model.training_info for graph in (info.initialization, info.algorithm))]
    for function in model.functions:
        waiting += [*_graphs_in(function.attribute_proto), *(g for node in function.node for g in subgraphs(node))]
    while waiting:
        yield (graph := waiting.pop(0))
        waiting += [inner for node in graph.node for inner in subgraphs(node)]


def _graphs_in(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _least_bytes(tensor: onnx.TensorProto) -> int:
    """Return the fewest bytes that can hold a tensor. A type of one byte in numpy may be packed four to a byte."""
    try:
        width = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except KeyError:  # a type of a later release of ONNX
        return 0
    return math.prod(tensor.dims) * width // (4 if width == 1 else 1)


def _text(value: str | bytes) -> str:
    """Return a string of a graph as text. protobuf gives bytes for one that is not UTF-8, which then names no file."""
    return value if isinstance(value, str) else value.decode(errors="replace").replace("\ufffd", "?")
