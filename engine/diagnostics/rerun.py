"""Run a Case in a worker of its own, so that it disturbs no other run and inherits nothing from one."""

from pathlib import Path

from msgspec.structs import replace

from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.diagnostics.diagnoser import Diagnoser
from engine.events import Listener
from engine.graphs.cases import run_graph_case
from engine.inference.host import ModelHost
from engine.inference.outcome_builder import refused_outcome
from engine.models.library import Library
from engine.providers.device_list import DeviceList


async def run_afresh(
    case: Case,
    library: Library,
    devices: DeviceList,
    listener: Listener,
    *,
    safety_checks: bool = True,
    capture: bool = False,
    minidump: Path | None = None,
) -> Outcome:
    """Run the Case in a new worker, in spite of the check's warnings, and return its Outcome.

    A refusal, such as a missing model, is not raised. It becomes an Outcome at the stage "start", so the caller can go
    on.
    """
    diagnoser = Diagnoser(library, devices)
    host = ModelHost(library, devices, listener, diagnoser)
    host.options.capture, host.options.minidump = capture, minidump
    try:
        if case.graph:
            outcome = await run_graph_case(case, devices, capture=capture, minidump=minidump)
            return replace(outcome, findings=await diagnoser.explain(case, outcome))
        return await host.run(case, force=True, safety_checks=safety_checks)
    except (UserError, OSError) as error:
        return refused_outcome(describe(error), case.model.name)
    finally:
        await host.close()
