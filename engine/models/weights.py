"""Find and redirect a graph's external weights, so that a copy of the graph can run from another folder.

An external tensor holds no values. It names a file (its location), and may give an offset and a length in that file.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx


def stored(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor that a graph stores: its initializers, its constants, and those inside an If or a Loop."""
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from stored(inner)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs that are nested in a node, such as the branches of an If or the body of a Loop."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def place_of(tensor: onnx.TensorProto) -> dict[str, str]:
    """Return an external tensor's "location", with its "offset" and "length" if it gives them.

    The result is empty for a tensor whose values are inside the graph's own file.
    """
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries and {"location": "", **entries}


def files_of(graph: onnx.GraphProto) -> set[str]:
    """Return the locations of all the files that hold a graph's external weights."""
    return {place["location"] for tensor in stored(graph) if (place := place_of(tensor))}


def relocate(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Change the locations of a graph's external weights in place. `names` maps old locations to new ones."""
    for tensor in stored(graph):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = names.get(entry.value, entry.value)


def real_folder(graph: onnx.GraphProto, path: Path) -> Path:
    """Return the nearest folder that holds all the weights of the graph read from `path`, once links are followed.

    In Hugging Face's cache the weights are behind symbolic links, which the runtime follows only for a graph that it
    read from that same folder.
    """
    files = [(path.parent / name).resolve() for name in files_of(graph) or [path.name]]
    holders = (folder for folder in files[0].parents if all(file.is_relative_to(folder) for file in files))
    return next(holders, path.parent.resolve())


def follow_links(graph: onnx.GraphProto, path: Path) -> Path:
    """Point a graph's locations at the real files, relative to its `real_folder`, and return that folder."""
    folder, real = real_folder(graph, path), {name: (path.parent / name).resolve() for name in files_of(graph)}
    inside = {name: file for name, file in real.items() if file.is_relative_to(folder)}
    relocate(graph, {name: file.relative_to(folder).as_posix() for name, file in inside.items()})
    return folder
