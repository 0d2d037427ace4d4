"""Open an ONNX graph while its external weights stay on the disk, and cut subgraphs from it."""

import heapq
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from engine.base.destinations import destination
from engine.base.errors import UserError
from engine.base.files import replacing
from engine.base.units import format_bytes
from engine.models import weights
from engine.models.folder import GenaiFolder
from engine.models.graph_facts import load_graph
from engine.models.hazards import UnsafeModelError, graph_hazards, require_runnable_from

Tensors = dict[str, NDArray[Any]]
GRAPH_LIMIT_BYTES = 2**31  # protobuf's own limit on the size of a message
_SHAPE_LIKE_VALUES = 64  # an integer tensor with no more values than this is taken to hold a shape or axes


@dataclass(frozen=True)
class Graph:
    """An ONNX model whose nodes are listed in an order in which they can run, with the folder of its weights."""

    model: onnx.ModelProto
    folder: Path  # what the locations of its external weights are relative to

    @property
    def nodes(self) -> Any:
        return self.model.graph.node

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs that a run must be given, which leaves out those that have a default in an initializer."""
        stored = {tensor.name for tensor in self.model.graph.initializer}
        return [value for value in self.model.graph.input if value.name not in stored]

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.model.opset_import if entry.domain in ("", "ai.onnx")), 0)

    def with_nodes(self, nodes: list[onnx.NodeProto]) -> "Graph":
        """Return a copy of the graph that has `nodes` in place of its own."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        return Graph(model, self.folder)

    def head(self, count: int, outputs: list[str] | None = None) -> "Graph":
        """Return the subgraph of the first `count` nodes.

        Unless `outputs` names others, its outputs are all the tensors that the rest of the graph would take from it.
        """
        return self._subgraph(0, count, self._frontier(0, count) if outputs is None else outputs, {})

    def needs(self, start: int, stop: int) -> list[str]:
        """Return the names of the tensors that the nodes from `start` up to `stop` take from earlier nodes."""
        earlier = {name for node in self.nodes[:start] for name in node.output}
        return [*dict.fromkeys(name for node in self.nodes[start:stop] for name in reads(node) if name in earlier)]

    def cut(self, start: int, stop: int, known: Tensors) -> "Graph":
        """Return the subgraph of the nodes from `start` up to `stop`, with inputs of fixed shapes.

        The shapes come from `known`, which holds values for the graph's inputs and for the tensors that `needs` names.
        """
        return self._subgraph(start, stop, self._frontier(start, stop), known)

    def save(self, path: Path, *, inline: bool = False, staged: bool = False) -> None:
        """Write the graph to `path` together with its weights, so that it runs without the original's files.

        With `inline`, the weights go inside the file if they are small enough. Otherwise their files are copied beside
        it. `staged` says that `path` is in the folder of one of the library's jobs, and not where the user chose.
        """
        model = self.with_nodes(list(self.nodes)).model
        external = [tensor for tensor in weights.stored(model) if tensor.external_data]
        path.parent.mkdir(parents=True, exist_ok=True)
        lengths = (int(weights.place_of(tensor).get("length", GRAPH_LIMIT_BYTES)) for tensor in external)
        if inline and sum(lengths) < GRAPH_LIMIT_BYTES // 2:
            for tensor in external:
                with (self.folder / (place := weights.place_of(tensor))["location"]).open("rb") as file:
                    file.seek(int(place.get("offset", 0)))
                    tensor.raw_data = file.read(int(place["length"]))
                del tensor.external_data[:]
                tensor.ClearField("data_location")
        else:
            names = sorted(weights.files_of(model))
            copies = {name: f"{path.name}.data{index or ''}" for index, name in enumerate(names)}
            for name, copy in copies.items():
                with replacing(path.with_name(copy)) as scratch:
                    shutil.copyfile(self.folder / name, scratch)
            weights.relocate(model, copies)
        with path.open("wb") if staged else destination(path) as stream:
            stream.write(model.SerializeToString())

    def _frontier(self, start: int, stop: int) -> list[str]:
        """Return the names of these nodes' outputs that are needed afterwards, or else that of their last output."""
        wanted = {name for node in self.nodes[stop:] for name in reads(node)}
        wanted |= {value.name for value in self.model.graph.output}
        made = [name for node in self.nodes[start:stop] for name in node.output if name]
        return [name for name in made if name in wanted] or made[-1:]

    def _subgraph(self, start: int, stop: int, outputs: list[str], known: Tensors) -> "Graph":
        source, nodes = self.model.graph, self.nodes[start:stop]
        made = {name for node in nodes for name in node.output}
        taken = dict.fromkeys(name for node in nodes for name in reads(node) if name not in made)
        stored = [tensor for tensor in source.initializer if tensor.name in taken]
        declared = {value.name: value for value in self.inputs}
        inputs = []
        for name in taken:
            if (array := known.get(name)) is None:
                inputs += [declared[name]] if name in declared else []
            elif array.dtype.kind == "i" and array.size <= _SHAPE_LIKE_VALUES and name not in declared:
                stored.append(numpy_helper.from_array(array, name))  # a provider wants shapes and axes as constants
            else:
                inputs.append(described(name, array))
        graph = helper.make_graph(
            nodes, "subgraph", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], stored
        )
        model = helper.make_model(graph, opset_imports=self.model.opset_import, functions=self.model.functions)
        model.ir_version = max(self.model.ir_version, 4)  # before IR version 4, each weight had to be an input too
        return Graph(model, self.folder)


def graph_of(folder: GenaiFolder) -> Graph:
    """Read the graph of a model's decoder, as `open_graph` does."""
    graph = open_graph(folder.graph_path, folder.path)
    require_runnable_from(folder, graph.folder)
    return graph


def open_graph(path: Path, home: Path | None = None) -> Graph:
    """Read a user's .onnx file and sort its nodes, or raise a UserError that says why it cannot be used.

    Its weights must be inside `home`, which is by default the file's own folder.
    """
    home = home or path.parent
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give an .onnx file.")
    if path.stat().st_size >= GRAPH_LIMIT_BYTES:
        raise UserError(f"{path} is above ONNX's limit of {format_bytes(GRAPH_LIMIT_BYTES)}. Save its weights apart.")
    if hazard := next(graph_hazards(home, path.relative_to(home).as_posix()), None):
        raise UnsafeModelError(hazard)
    model = load_graph(path)
    for name in sorted(weights.files_of(model)):
        if not (path.parent / name).is_file():
            raise UserError(f"{path} keeps its weights in {name[:200]}, which is missing. Put that file beside it.")
    graph = Graph(model, weights.follow_links(model, path, home))
    return graph.with_nodes(_in_running_order(list(graph.nodes), path))


def described(name: str, array: NDArray[Any]) -> onnx.ValueInfoProto:
    """Return the declaration of a graph input or output that has the type and the shape of `array`."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(array.dtype)), array.shape)


def name_of(node: onnx.NodeProto) -> str:
    """Return what to call a node in a message. Names are optional in ONNX, so it may be its output's name."""
    return str(node.name or next(iter(node.output), node.op_type))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that a node reads, with those that an If's or a Loop's body takes from outside."""
    yield from filter(None, node.input)
    for inner in weights.subgraphs(node):
        own = {name for each in inner.node for name in each.output}
        own |= {value.name for value in inner.input} | {tensor.name for tensor in inner.initializer}
        yield from (name for each in inner.node for name in reads(each) if name not in own)


def _in_running_order(nodes: list[onnx.NodeProto], path: Path) -> list[onnx.NodeProto]:
    """Return the nodes sorted so that each follows those that it reads from. A sorted list keeps its order.

    The ONNX standard demands this order, but the runtime does not, so edited graphs often lack it.
    """
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    waits_for = [{maker[name] for name in reads(node) if name in maker} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(waits_for):
        for each in earlier:
            followers[each].append(index)
    ready, order = [index for index, earlier in enumerate(waits_for) if not earlier], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for follower in followers[index]:
            waits_for[follower].discard(index)
            if not waits_for[follower]:
                heapq.heappush(ready, follower)
    if not nodes or len(order) < len(nodes):
        raise UserError(f"The graph in {path} has {'a cycle' if nodes else 'no nodes'}. Export the model again.")
    return [nodes[index] for index in order]
