"""Run a Case whose model is a bare ONNX file, and judge its result against the CPU's."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from engine.base import paths
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import WRONG_STAGE, Case, Outcome
from engine.graphs import departure
from engine.graphs.fitting import fit_inputs
from engine.graphs.graph import open_graph
from engine.graphs.runs import GraphRun, GraphRunner
from engine.providers.device_list import DeviceList
from engine.runtimes.store import RuntimeStore, is_current


async def run_graph_case(case: Case, devices: DeviceList, *, capture: bool, minidump: Path | None) -> Outcome:
    """Return the Outcome of a Case with a `graph`. Inputs that the CPU rejects raise a UserError."""
    assert case.graph
    runtime = await off_loop(RuntimeStore(paths.runtimes()).find, case.runtime)
    device = devices.resolve(case.device, plugins=is_current(case.runtime))
    graph = await off_loop(open_graph, Path(case.model.name))
    async with GraphRunner(devices, runtime=runtime, capture=capture, minidump=minidump) as runner:
        fitted = await fit_inputs(runner, graph, case.graph, {}, lambda _: None)
        if fitted.is_rejected:
            raise UserError(f"The CPU rejects the inputs: {fitted.listing()}. Find others with 'dmlchat probe'.")
        run = await runner.run(graph, fitted.feeds, device, case.options.optimization or "all")
    return replace(judged(run, fitted.reference, case.graph.tolerance), model=case.model.name)


def judged(run: GraphRun, reference: GraphRun, tolerance: float) -> Outcome:
    """Return a run's Outcome, which is an error at WRONG_STAGE if its result departs too far from the reference."""
    name, error = departure.worst(run.tensors, reference.tensors)
    if error <= tolerance:
        return run.outcome
    size = f", and is off by {departure.as_percentage(error)}" if np.isfinite(error) else ""
    words = f"{name} {departure.example(run.tensors[name], reference.tensors[name])}{size}"
    return replace(run.outcome, status="error", stage=WRONG_STAGE, error=f"The output {words}.")
