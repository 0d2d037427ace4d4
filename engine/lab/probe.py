"""The probe command: run any ONNX file on a device, and narrow a failure or a wrong result down to one node."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np

from engine.base.background import in_thread
from engine.base.errors import UserError
from engine.case import Optimization, Outcome, Status
from engine.diagnostics.signature import signature_of
from engine.events import Progress
from engine.lab.graphs import departure
from engine.lab.graphs.feeds import made_up
from engine.lab.graphs.graph import Graph, Tensors, name_of, open_graph
from engine.lab.graphs.isolate import Isolator, Shows, Subgraph
from engine.lab.graphs.rewrites import with_flat_matmuls, with_shape_outputs
from engine.lab.graphs.runs import GraphRun, GraphRunner
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError
from engine.providers.devices import Device
from engine.providers.directml import HIGHEST_MATMUL_RANK

_LEVELS: tuple[Optimization, ...] = get_args(Optimization)


class Trial(msgspec.Struct, frozen=True):
    """The result of running the whole graph on one device at one optimisation level."""

    device: str
    optimization: Optimization
    status: Status | Literal["wrong"]
    result: str


class Probing(msgspec.Struct, kw_only=True):
    """All that a probe found. Its fields are those of the command's JSON output."""

    status: Status | Literal["wrong"] = "ok"  # that of the device's first trial that did not pass
    trials: list[Trial] = []
    error: str | None = None
    node: str | None = None
    op_type: str | None = None
    input_shapes: dict[str, list[int]] = {}
    repro: str | None = None  # the path of the smallest model that shows the fault, usually one operator
    repro_nodes: int = 0
    repaired: str | None = None  # the path of a repaired copy of the whole model
    repaired_error: float | None = None  # that copy's relative error, against the CPU's result for the original
    notices: list[str] = []

    def sentences(self) -> list[str]:
        """Return the findings as sentences for the user."""
        if self.status == "ok":
            return self.notices or ["It runs at every optimisation level."]
        shapes = ", ".join(f"{name} {shape}" for name, shape in self.input_shapes.items())
        size = (
            "That operator alone shows it" if self.repro_nodes == 1 else f"It takes {self.repro_nodes} nodes to show it"
        )
        lines = [
            self.node and f"The node at fault is {self.node} ({self.op_type}).",
            self.error and " ".join(self.error.split())[:600],
            self.repro and f"{size}, with {shapes}: {self.repro}",
            self.repaired and f"A repaired copy runs, within {self.repaired_error:.1g} of the CPU: {self.repaired}",
        ]
        return [*filter(None, lines), *self.notices]


class Prober:
    """Probes one file. It tries each optimisation level, finds the node at fault, and repairs it where it can."""

    def __init__(self, job: Job, device: Device, on_trial: Callable[[Trial], None] = lambda _: None) -> None:
        self._job, self._device, self._on_trial = job, device, on_trial
        self._runner = GraphRunner(job)
        self._result = Probing()

    async def run(self, path: Path, out: Path, sizes: Mapping[str, int]) -> Probing:
        """Probe the file at `path`, and write any reproduction or repaired copy into the folder `out`.

        `sizes` gives sizes to the free dimensions of the graph's inputs, by their names.
        """
        self._job.report(Progress("Reading the graph"))
        async with self._runner:
            graph = await in_thread(lambda _: open_graph(path))
            feeds = await in_thread(lambda _: made_up(graph, sizes))
            try:
                await self._probe(graph, feeds, out / path.stem)
            except TooManyResetsError as error:
                self._result.notices.append(f"The search is not finished. {error}")
        return self._result

    async def _probe(self, graph: Graph, feeds: Tensors, stem: Path) -> None:
        result, runner = self._result, self._runner
        self._job.report(Progress("Running it on the CPU"))
        reference = await runner.reference(graph, feeds)
        if reference.outcome.stage in ("start", "import"):
            raise UserError(f"ONNX Runtime cannot start: {reference.outcome.error} Run 'dmlchat doctor'.")
        plan = [(self._device, level) for level in _LEVELS] + [(runner.cpu, _LEVELS[-1])] * (self._device != runner.cpu)
        failure: tuple[Optimization, Outcome] | None = None
        for done, (device, level) in enumerate(plan):
            self._job.report(Progress(f"Running it on {device.id}, with optimisation: {level}", done, len(plan)))
            run = await runner.run(graph, feeds, device, level)
            result.trials.append(trial := Trial(device.id, level, *_judge(run, reference)))
            self._on_trial(trial)
            if trial.status != "ok" and device == self._device and failure is None:
                failure = level, run.outcome
                result.status, result.error = trial.status, str(run.outcome.exit or run.outcome.error or trial.result)
        if failure is None:
            return
        level, outcome = failure
        isolator = Isolator(runner, graph, feeds, self._device, level, self._job.report)
        shows: Shows = isolator.departs if result.status == "wrong" else isolator.fails_like(outcome)
        if not await shows(graph.head(len(graph.nodes)), feeds):
            result.notices.append("The same nodes run when they are copied into a new file, so no node is to blame.")
            return
        index = await isolator.first_node(shows)
        result.node, result.op_type = name_of(graph.nodes[index]), graph.nodes[index].op_type
        if result.status == "wrong":
            result.error = (await isolator.how_it_departs(index))[0]
        if subgraph := await isolator.smallest_subgraph(index, shows):
            await in_thread(lambda _: self._write(subgraph, Path(f"{stem}-repro.onnx")))
        else:
            result.notices.append("The node does not fail once it is cut out, so there is no smaller model.")
        if result.op_type == "MatMul" and reference.ok:
            await self._repair(graph, feeds, reference, Path(f"{stem}-repaired.onnx"))

    def _write(self, subgraph: Subgraph, path: Path) -> None:
        """Save the subgraph that reproduces the fault, with its inputs beside it, and note it in the result."""
        result, stored = self._result, {tensor.name: tensor for tensor in subgraph.graph.model.graph.initializer}
        subgraph.graph.save(path, inline=True)
        np.savez(path.with_suffix(".npz"), *subgraph.feeds.values())
        result.repro, result.repro_nodes = str(path.absolute()), len(subgraph.graph.nodes)
        result.input_shapes = {name: list(array.shape) for name, array in subgraph.feeds.items()}
        result.input_shapes |= {name: list(tensor.dims) for name, tensor in stored.items()}

    async def _repair(self, graph: Graph, feeds: Tensors, reference: GraphRun, path: Path) -> None:
        """Flatten any MatMul above DirectML's rank limit, and save that copy if it gives the right result."""
        result = self._result
        self._job.report(Progress("Repairing the model"))
        shapes = await self._runner.reference(with_shape_outputs(graph), feeds)
        ranks = {name.removesuffix("/shape"): len(shape) for name, shape in shapes.tensors.items()}
        if max(ranks.values(), default=0) <= HIGHEST_MATMUL_RANK:
            return
        repaired, count = await in_thread(lambda _: with_flat_matmuls(graph, ranks))
        run = await self._runner.run(repaired, feeds, self._device, _LEVELS[-1])
        status, words = _judge(run, reference)
        if status != "ok":
            result.notices.append(f"With its {count} MatMul above four dimensions flattened, it still fails: {words}")
            return
        await in_thread(lambda _: repaired.save(path))
        result.repaired, result.repaired_error = (
            str(path.absolute()),
            departure.worst(run.tensors, reference.tensors)[1],
        )


def _judge(run: GraphRun, reference: GraphRun) -> tuple[Status | Literal["wrong"], str]:
    """Return a run's status, which is "wrong" if it departs from the reference, and a few words for the user."""
    if not run.ok:
        signature = signature_of(run.outcome)
        if signature.stage == "prefill":  # the worker's name for a graph's first run, but this may be no language model
            signature = dataclasses.replace(signature, stage="the run")
        return run.outcome.status, str(signature)
    if not reference.ok:
        return "ok", "ok, but the CPU gave nothing to compare with"
    name, error = departure.worst(run.tensors, reference.tensors)
    if error > departure.WRONG_FROM:
        return "wrong", f"wrong: {name} " + (f"is off by {error:.0%}" if np.isfinite(error) else "is not finite")
    return "ok", f"ok, within {error:.1g} of the CPU's fp32 result"
