"""Find the node at which a graph first fails, or first gives another result than the CPU.

The search is a bisection over heads of the graph, where a head is the subgraph of its first so many nodes. That works
even if the error names no node. Unlike making every tensor an output at once, it also leaves the optimiser free to fuse
whatever lies before the cut.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from engine.base.background import off_loop
from engine.case import WRONG_FROM, Optimization, Outcome
from engine.diagnostics.signature import signature_of
from engine.events import Progress, Reporter
from engine.graphs import departure
from engine.graphs.graph import Graph, Tensors, described
from engine.graphs.runs import GraphRunner
from engine.lab.search import first_true
from engine.providers.devices import Device

# A test of whether a subgraph shows the fault that is being searched for. It returns None if the subgraph fails for a
# reason of its own, because the optimiser trips over some cuts.
Shows = Callable[[Graph, Tensors], Awaitable[bool | None]]


@dataclass(frozen=True)
class Subgraph:
    """Some nodes cut out of a graph, with the input values on which they show its fault."""

    graph: Graph
    feeds: Tensors


class Isolator:
    """Searches one graph for the nodes behind a fault, on one device and at one optimisation level."""

    def __init__(
        self,
        runner: GraphRunner,
        graph: Graph,
        feeds: Tensors,
        device: Device,
        level: Optimization,
        report: Reporter,
        tolerance: float = WRONG_FROM,
    ) -> None:
        self._tolerance = tolerance
        self._runner, self._graph, self._feeds = runner, graph, feeds
        self._device, self._level, self._report = device, level, report

    def fails_like(self, failure: Outcome) -> Shows:
        """Return a test of whether a subgraph fails with the same status and cause as `failure`.

        The stage is ignored, because a fault that shows only in the run while shapes are free shows in the load once
        they are fixed.
        """
        wanted = signature_of(failure)

        async def shows(graph: Graph, feeds: Tensors) -> bool | None:
            seen = signature_of((await self._runner.run(graph, feeds, self._device, self._level)).outcome)
            if (seen.status, seen.cause) == (wanted.status, wanted.cause):
                return True
            return False if seen.status == "ok" else None

        return shows

    async def departs(self, graph: Graph, feeds: Tensors) -> bool | None:
        """Return whether the device's result is wrong by the CPU's reference, or None if either run fails."""
        seen = await self._runner.run(graph, feeds, self._device, self._level)
        expected = await self._runner.reference(graph, feeds)
        if not (seen.ok and expected.ok):
            return None
        return departure.worst(seen.tensors, expected.tensors)[1] > self._tolerance

    async def first_node(self, shows: Shows) -> int:
        """Return the index of the last node of the shortest head that shows the fault. The whole graph must show it."""
        count, done = len(self._graph.nodes), 0

        async def head_shows(length: int) -> bool | None:
            nonlocal done
            self._report(Progress("Searching the graph", done, max(done, count.bit_length())))
            done += 1
            return await shows(await off_loop(self._graph.head, length), self._feeds)

        return await first_true(0, count, head_shows) - 1

    async def smallest_subgraph(self, last: int, shows: Shows) -> Subgraph | None:
        """Return the shortest run of nodes that ends at index `last` and shows the fault, or None if none does."""

        async def subgraph_shows(length: int) -> bool:
            self._report(Progress("Cutting the node out"))
            subgraph = await self._cut(last + 1 - length, last + 1)
            if subgraph and await shows(subgraph.graph, subgraph.feeds):
                found.append(subgraph)
                return True
            return False

        found: list[Subgraph] = []
        if not await subgraph_shows(1) and await subgraph_shows(last + 1):
            await first_true(1, last + 1, subgraph_shows)
        return await self._with_typed_outputs(found[-1]) if found else None

    async def how_it_departs(self, index: int) -> tuple[str, bool]:
        """Return words that say how the output of a node is wrong, and whether an overflow of fp16 explains it."""
        head, made = self._graph.head(index + 1), self._graph.nodes[index].output
        seen = await self._runner.run(head, self._feeds, self._device, self._level)
        expected = await self._runner.reference(head, self._feeds)
        own = {name: array for name, array in seen.tensors.items() if name in made}
        name = departure.worst(own, expected.tensors)[0] or departure.worst(seen.tensors, expected.tensors)[0]
        if not name:
            return "Its output could not be read.", False
        taken = self._graph.needs(index, index + 1)
        inputs = (await self._runner.reference(self._graph.head(index, taken), self._feeds)).tensors if taken else {}
        return departure.describe(seen.tensors[name], expected.tensors[name], inputs)

    async def _cut(self, start: int, stop: int) -> Subgraph | None:
        """Cut these nodes out, and feed them what the earlier nodes really compute on this device.

        Return None if those values cannot be obtained.
        """
        known = dict(self._feeds)
        if taken := self._graph.needs(start, stop):
            head = await off_loop(self._graph.head, start, taken)
            known |= (await self._runner.run(head, self._feeds, self._device, self._level)).tensors
            if not all(name in known for name in taken):
                return None
        graph = await off_loop(self._graph.cut, start, stop, known)
        return Subgraph(graph, {value.name: known[value.name] for value in graph.inputs})

    async def _with_typed_outputs(self, subgraph: Subgraph) -> Subgraph:
        """Declare the types and shapes of a subgraph's outputs. The runtime needs none, but other tools do."""
        tensors = (await self._runner.run(subgraph.graph, subgraph.feeds, self._runner.cpu, "none")).tensors
        for value in subgraph.graph.model.graph.output:
            if value.name in tensors:
                value.CopyFrom(described(value.name, tensors[value.name]))
        return subgraph
