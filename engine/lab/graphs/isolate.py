"""Find the node at which a graph first fails, or first computes something else than the CPU.

Ever shorter heads of the graph are run. That needs no name in the error, and unlike exposing every tensor at once,
it leaves the optimiser free to fuse whatever lies before the cut.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from engine.base.background import in_thread
from engine.case import Optimization, Outcome
from engine.diagnostics.signature import signature_of
from engine.events import Progress, Reporter
from engine.lab.graphs import departure
from engine.lab.graphs.graph import Graph, Tensors, described
from engine.lab.graphs.runs import GraphRunner
from engine.lab.search import first_true
from engine.providers.devices import Device

# None where a piece fails for a reason of its own: the optimiser trips over some cuts.
Shows = Callable[[Graph, Tensors], Awaitable[bool | None]]


@dataclass(frozen=True)
class Piece:
    graph: Graph
    feeds: Tensors


class Isolator:
    def __init__(
        self, runner: GraphRunner, graph: Graph, feeds: Tensors, device: Device, level: Optimization, report: Reporter
    ) -> None:
        self._runner, self._graph, self._feeds = runner, graph, feeds
        self._device, self._level, self._report = device, level, report

    def fails_like(self, failure: Outcome) -> Shows:
        """At whatever stage: a fault that shows only in the run while shapes are free shows in the load once fixed."""
        wanted = signature_of(failure)

        async def shows(graph: Graph, feeds: Tensors) -> bool | None:
            seen = signature_of((await self._runner.run(graph, feeds, self._device, self._level)).outcome)
            if (seen.status, seen.cause) == (wanted.status, wanted.cause):
                return True
            return False if seen.status == "ok" else None

        return shows

    async def departs(self, graph: Graph, feeds: Tensors) -> bool | None:
        seen = await self._runner.run(graph, feeds, self._device, self._level)
        expected = await self._runner.reference(graph, feeds)
        if not (seen.ok and expected.ok):
            return None
        return departure.worst(seen.tensors, expected.tensors)[1] > departure.WRONG_FROM

    async def first_node(self, shows: Shows) -> int:
        """The index of the last node of the shortest head that shows it. The whole graph must."""
        count, done = len(self._graph.nodes), 0

        async def head_shows(length: int) -> bool | None:
            nonlocal done
            self._report(Progress("Searching the graph", done, max(done, count.bit_length())))
            done += 1
            return await shows(await in_thread(lambda _: self._graph.head(length)), self._feeds)

        return await first_true(0, count, head_shows) - 1

    async def smallest_piece(self, last: int, shows: Shows) -> Piece | None:
        """The node alone if that shows it, and else the fewest nodes before it that do."""

        async def piece_shows(length: int) -> bool:
            self._report(Progress("Cutting the node out"))
            if (piece := await self._cut(last + 1 - length, last + 1)) and await shows(piece.graph, piece.feeds):
                found.append(piece)
                return True
            return False

        found: list[Piece] = []
        if not await piece_shows(1) and await piece_shows(last + 1):
            await first_true(1, last + 1, piece_shows)
        return await self._with_typed_outputs(found[-1]) if found else None

    async def how_it_departs(self, index: int) -> tuple[str, bool]:
        """As engine.lab.graphs.departure.describe."""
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

    async def _cut(self, start: int, stop: int) -> Piece | None:
        """Its inputs are what the nodes before it really gave on this device."""
        known = dict(self._feeds)
        if taken := self._graph.needs(start, stop):
            head = await in_thread(lambda _: self._graph.head(start, taken))
            known |= (await self._runner.run(head, self._feeds, self._device, self._level)).tensors
            if not all(name in known for name in taken):
                return None
        graph = await in_thread(lambda _: self._graph.cut(start, stop, known))
        return Piece(graph, {value.name: known[value.name] for value in graph.inputs})

    async def _with_typed_outputs(self, piece: Piece) -> Piece:
        """The runtime needs no types there, but other tools do."""
        tensors = (await self._runner.run(piece.graph, piece.feeds, self._runner.cpu, "none")).tensors
        for value in piece.graph.model.graph.output:
            if value.name in tensors:
                value.CopyFrom(described(value.name, tensors[value.name]))
        return piece
