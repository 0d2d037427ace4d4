"""Where a graph's external weights lie, for a copy of the graph that is to run from elsewhere."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx


def stored(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Every tensor: the initializers, the constants, and those in the branches of an If or a Loop."""
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from stored(inner)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def place_of(tensor: onnx.TensorProto) -> dict[str, str]:
    """Its location, and its offset and length if it gives them. Empty for a tensor inside the graph's file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries and {"location": "", **entries}


def files_of(graph: onnx.GraphProto) -> set[str]:
    return {place["location"] for tensor in stored(graph) if (place := place_of(tensor))}


def relocate(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for tensor in stored(graph):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names.get(entry.value, entry.value)


def real_folder(graph: onnx.GraphProto, path: Path) -> Path:
    """The nearest folder that really holds all the weights of the graph that was read from `path`.

    In Hugging Face's cache they are behind links, which the runtime follows only for a graph that it read from there.
    """
    files = [(path.parent / name).resolve() for name in files_of(graph) or [path.name]]
    holders = (folder for folder in files[0].parents if all(file.is_relative_to(folder) for file in files))
    return next(holders, path.parent.resolve())


def follow_links(graph: onnx.GraphProto, path: Path) -> Path:
    """Make the locations relative to `real_folder`, and return that."""
    folder, real = real_folder(graph, path), {name: (path.parent / name).resolve() for name in files_of(graph)}
    inside = {name: file for name, file in real.items() if file.is_relative_to(folder)}
    relocate(graph, {name: file.relative_to(folder).as_posix() for name, file in inside.items()})
    return folder
