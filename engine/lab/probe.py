"""The probe command: run any ONNX file on a device, and narrow a failure or a wrong result down to one node."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import WRONG_STAGE, BareGraph, Case, ModelRef, Optimization, Options, Outcome
from engine.diagnostics import repro
from engine.diagnostics.lab_notes import LabNotes
from engine.diagnostics.last_run import Run
from engine.diagnostics.pinning import pin
from engine.diagnostics.run_causes import explain_outcome
from engine.diagnostics.signature import signature_of
from engine.events import Progress
from engine.graphs import bodies, departure
from engine.graphs.cases import judged
from engine.graphs.feeds import declaration, made_up
from engine.graphs.fitting import Fitted, fit_inputs
from engine.graphs.graph import Graph, name_of, open_graph
from engine.graphs.rewrites import with_flat_matmuls, with_shape_outputs, with_weights_as_inputs
from engine.graphs.runs import GraphRun, GraphRunner
from engine.lab.isolate import Isolator, Shows, Subgraph
from engine.lab.job import Job
from engine.lab.probing import NodeError, ProbeStatus, Probing, Trial
from engine.lab.resets import TooManyResetsError
from engine.providers.directml import HIGHEST_MATMUL_RANK
from engine.runtimes.releases import for_bare_graph
from engine.runtimes.store import is_current

_LEVELS: tuple[Optimization, ...] = get_args(Optimization)
_MOST_MEASURED_NODES = 300
_WORTH_A_TABLE = 1e-3  # a relative error that fp32 rounding alone seldom reaches


def graph_case(path: Path, device: str = "auto", runtime: str | None = None, setup: BareGraph | None = None) -> Case:
    """Return the Case that runs the ONNX file at `path`."""
    model, release = ModelRef(str(path.absolute())), runtime and for_bare_graph(runtime)
    return Case(model=model, device=device, runtime=release, options=Options(seed=0), graph=setup or BareGraph())


def declared_inputs(path: Path) -> dict[str, str]:
    """Return the type and the shape of each input of an ONNX file, in words."""
    return {value.name: declaration(value) for value in open_graph(path).inputs}


class Prober:
    """Probes one Case. It tries each optimisation level, finds the node at fault, and repairs it where it can."""

    def __init__(self, job: Job, case: Case, on_trial: Callable[[Trial], None] = lambda _: None) -> None:
        assert case.graph
        self._job, self._on_trial, self._setup = job, on_trial, case.graph
        self._device = job.devices.resolve(case.device, plugins=is_current(case.runtime))
        self._result, self._notes = Probing(), LabNotes()
        self._runner: GraphRunner
        self._fitted: Fitted
        self.case, self.outcome = case, Outcome()  # afterwards, the run that failed first, or else the last one

    async def run(self, out: Path, sizes: Mapping[str, int], *, capture: bool = False) -> Probing:
        """Probe the file, write any smaller or repaired model into the folder `out`, and keep the run for a report.

        `sizes` gives sizes to free dimensions by their names. With `capture`, the run is repeated with that on.
        """
        job, result, path = self._job, self._result, Path(self.case.model.name)
        job.report(Progress("Reading the graph"))
        graph, runtime = await off_loop(open_graph, path), await job.runtime(self.case.runtime)

        async def suits(guess: Fitted) -> bool:
            """A crash or a lost GPU is a fault whatever the sizes, so that guess is kept."""
            run = await self._runner.run(graph, guess.feeds, self._device, _LEVELS[-1])
            outcome = judged(run, guess.reference, self._setup.tolerance)
            return outcome.status != "error" or outcome.device_lost or outcome.stage not in ("run", WRONG_STAGE)

        async with GraphRunner(job.devices, job, runtime=runtime) as self._runner:
            self._fitted = fitted = await fit_inputs(self._runner, graph, self._setup, sizes, job.report, suits)
            self.case, result.inputs = replace(self.case, graph=fitted.setup, device=self._device.id), fitted.in_words
            result.runtime, result.tolerance = runtime.bare_name, fitted.setup.tolerance
            result.passed_over = fitted.passed_over
            if fitted.is_rejected:
                result.status, result.error = "invalid-input", fitted.reference.outcome.error
                result.input_shapes, result.tried_inputs = fitted.setup.shapes, fitted.tried
                return result
            try:
                await self._probe(graph, out / path.stem)
                if capture:
                    self.outcome = await job.run(self.case, Progress("Running it with capture on"), capture=True)
                    result.layers, result.log = self.outcome.layers, self.outcome.log
            except TooManyResetsError as error:
                result.notices.append(f"The search is not finished. {error}")
        result.findings = await off_loop(explain_outcome, self.case, self.outcome, job.library, job.devices)
        self.case = await pin(self.case, job.library, job.devices)
        self.outcome = replace(self.outcome, findings=result.findings)
        await job.conclude(
            Run(case=self.case, outcome=self.outcome, guarded=False), replace(self._notes, probe=result.for_an_issue())
        )
        return result

    async def _probe(self, graph: Graph, stem: Path) -> None:
        result, reference = self._result, self._fitted.reference
        await self._try_each_level(graph)
        largest = max((trial.error or 0 for trial in result.trials if trial.device == self._device.id), default=0)
        if result.status == "wrong" or (result.status == "ok" and largest > _WORTH_A_TABLE):
            await self._measure_nodes(graph)
        if result.status == "ok":
            return
        isolator = self._isolator(graph)
        shows: Shows = isolator.departs if result.status == "wrong" else isolator.fails_like(self.outcome)
        if not await shows(graph.head(len(graph.nodes)), self._fitted.feeds):
            result.notices.append("The same nodes run when they are copied into a new file, so no node is to blame.")
            return
        inner, index = await self._innermost_node(graph, shows)
        isolator = self._isolator(inner)
        result.node, result.op_type = name_of(inner.nodes[index]), inner.nodes[index].op_type
        if result.status == "wrong":
            result.error = (await isolator.how_it_departs(index))[0]
        if subgraph := await isolator.smallest_subgraph(index, shows):
            await off_loop(self._write, subgraph, Path(f"{stem}-repro.onnx"))
            await self._keep_as_script(subgraph, shows)
        else:
            result.notices.append("The node does not fail once it is cut out, so there is no smaller model.")
        if result.op_type == "MatMul" and reference.ok and not result.inside:
            await self._repair(graph, Path(f"{stem}-repaired.onnx"))

    async def _try_each_level(self, graph: Graph) -> None:
        result, cpu = self._result, self._runner.cpu
        plan = [(self._device, level) for level in _LEVELS] + [(cpu, _LEVELS[-1])] * (self._device != cpu)
        for done, (device, level) in enumerate(plan):
            self._job.report(Progress(f"Running it on {device.id}, with optimisation: {level}", done, len(plan)))
            run = await self._runner.run(graph, self._fitted.feeds, device, level)
            if run.outcome.stage in ("start", "import"):
                raise UserError(f"{result.runtime} cannot start: {run.outcome.error} Choose another release.")
            outcome, status, words, error = self._judge(run)
            result.trials.append(trial := Trial(device.id, level, status, words, error))
            self._on_trial(trial)
            if device == self._device and result.status == "ok":
                self.case = replace(self.case, options=replace(self.case.options, optimization=level))
                self.outcome, result.status = replace(outcome, model=self.case.model.name), status
                result.error = None if status == "ok" else str(outcome.exit or outcome.error)

    def _judge(self, run: GraphRun) -> tuple[Outcome, ProbeStatus, str, float | None]:
        """Return a run's Outcome, its status, a few words for the user, and its relative error if that is finite."""
        reference = self._fitted.reference
        outcome = judged(run, reference, self._setup.tolerance)
        error = departure.worst(run.tensors, reference.tensors)[1]
        if outcome.stage == WRONG_STAGE:
            words = str(outcome.error).removeprefix("The output ").removesuffix(".")
            return outcome, "wrong", f"wrong: {words}", error if np.isfinite(error) else None
        if not run.ok:
            return outcome, outcome.status, str(signature_of(outcome)), None
        if not reference.ok:
            return outcome, "ok", "ok, but the CPU gave nothing to compare with", None
        return outcome, "ok", f"ok, within {departure.as_percentage(error)} of the CPU's fp32 result", error

    def _isolator(self, graph: Graph) -> Isolator:
        level, feeds = self.case.options.optimization or "all", self._fitted.feeds
        return Isolator(self._runner, graph, feeds, self._device, level, self._job.report, self._setup.tolerance)

    async def _innermost_node(self, graph: Graph, shows: Shows) -> tuple[Graph, int]:
        """Return the node at fault, by a graph and its index there. For an If or a Loop, that is a node inside it."""
        feeds, index = self._fitted.feeds, await self._isolator(graph).first_node(shows)
        if (node := graph.nodes[index]).op_type in ("If", "Loop"):
            copier = graph.with_nodes([*graph.nodes[:index], *bodies.first_input_of(node)])
            known = (await self._runner.reference(copier.head(len(copier.nodes), [bodies.FIRST_INPUT]), feeds)).tensors
            for inner in bodies.opened(graph, index, known.get(bodies.FIRST_INPUT)):
                if len(inner.nodes) > index and await shows(inner, feeds):
                    self._result.inside.insert(0, f"{name_of(node)} ({node.op_type})")
                    return await self._innermost_node(inner, shows)
        return graph, index

    async def _measure_nodes(self, graph: Graph) -> None:
        """Measure the error of each node's output, or in a large graph, that of evenly spaced nodes."""
        self._job.report(Progress("Measuring the error of each node"))
        computing = [node for node in graph.nodes if node.op_type != "Constant" and any(node.output[:1])]
        stride = max(1, math.ceil(len(computing) / _MOST_MEASURED_NODES))
        nodes = computing[::-stride][::-1]  # counted from the end, so that the last node is among them
        exposed, feeds = graph.head(len(graph.nodes), [node.output[0] for node in nodes]), self._fitted.feeds
        seen = (await self._runner.run(exposed, feeds, self._device, self.case.options.optimization or "all")).tensors
        expected = (await self._runner.reference(exposed, feeds)).tensors
        for node in nodes:
            if (name := node.output[0]) in seen and name in expected and seen[name].dtype.kind == "f":
                error = departure.worst({name: seen[name]}, expected)[1]
                self._result.node_errors.append(
                    NodeError(name_of(node), node.op_type, error if np.isfinite(error) else None)
                )

    def _write(self, subgraph: Subgraph, path: Path) -> None:
        """Save the subgraph that reproduces the fault, with its inputs beside it, and note it in the result."""
        result, stored = self._result, {tensor.name: tensor for tensor in subgraph.graph.model.graph.initializer}
        subgraph.graph.save(path, inline=True)
        np.savez(path.with_suffix(".npz"), *subgraph.feeds.values())
        result.repro, result.repro_nodes = str(path.absolute()), len(subgraph.graph.nodes)
        result.input_shapes = {name: list(array.shape) for name, array in subgraph.feeds.items()}
        result.input_shapes |= {name: list(tensor.dims) for name, tensor in stored.items()}

    async def _keep_as_script(self, subgraph: Subgraph, shows: Shows) -> None:
        """If the fault needs neither the model's weights nor its inputs, keep a script that holds the whole graph."""
        bare = with_weights_as_inputs(subgraph.graph)
        if repro.can_embed(bare) and await shows(bare, feeds := await off_loop(made_up, bare, {})):
            setup = BareGraph(
                {name: list(array.shape) for name, array in feeds.items()}, tolerance=self._setup.tolerance
            )
            packages = self._job.runtimes.find(self.case.runtime).packages
            script = repro.graph_script(
                replace(self.case, graph=setup), self.outcome, bare, packages, self._job.devices, embed=True
            )
            self._notes = replace(self._notes, script=script)

    async def _repair(self, graph: Graph, path: Path) -> None:
        """Flatten any MatMul above DirectML's rank limit, and save that copy if it gives the right result."""
        result, feeds = self._result, self._fitted.feeds
        self._job.report(Progress("Repairing the model"))
        shapes = await self._runner.reference(with_shape_outputs(graph), feeds)
        ranks = {name.removesuffix("/shape"): len(shape) for name, shape in shapes.tensors.items()}
        if max(ranks.values(), default=0) <= HIGHEST_MATMUL_RANK:
            return
        repaired, count = await off_loop(with_flat_matmuls, graph, ranks)
        _, status, words, error = self._judge(await self._runner.run(repaired, feeds, self._device, _LEVELS[-1]))
        if status != "ok":
            result.notices.append(f"With its {count} MatMul above four dimensions flattened, it still fails: {words}")
            return
        await off_loop(repaired.save, path)
        result.repaired, result.repaired_error = str(path.absolute()), error
