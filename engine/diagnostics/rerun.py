"""Run a Case in a worker of its own, and explain what came of it."""

from pathlib import Path

from engine.base.background import in_thread
from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.diagnostics.explain import explain_outcome
from engine.events import Listener
from engine.inference.host import Runner
from engine.models.library import Library
from engine.providers.devices import DeviceList


async def run_afresh(
    case: Case,
    library: Library,
    devices: DeviceList,
    listener: Listener,
    *,
    guarded: bool = True,
    capture: bool = False,
    minidump: Path | None = None,
) -> Outcome:
    """A refusal is an Outcome here too, at the stage "start", so that the caller's work goes on."""
    runner = Runner(library, devices, listener)
    runner.capture, runner.minidump = capture, minidump
    try:
        outcome = await runner.run(case, guarded=guarded, force=True)
    except (UserError, OSError) as error:
        return Outcome(status="error", model=case.model.name, error=describe(error))
    finally:
        await runner.eject()
    outcome.findings = await in_thread(lambda _: explain_outcome(case, outcome, library, devices))
    return outcome
