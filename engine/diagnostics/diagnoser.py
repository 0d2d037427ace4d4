"""What a model host does with a run once it has ended: explain a failure, and keep the run for a report."""

from engine import diagnostics
from engine.base.background import off_loop
from engine.case import Case, Finding, Outcome
from engine.diagnostics.last_run import LastRun, Run
from engine.inference.host import Reviewer
from engine.models.library import Library
from engine.providers.device_list import DeviceList


class Diagnoser(Reviewer):
    """Adds the known causes to a failed run. Given a `last_run`, it also saves the runs there."""

    def __init__(self, library: Library, devices: DeviceList, last_run: LastRun | None = None) -> None:
        self._library, self._devices, self._last_run = library, devices, last_run

    async def explain(self, case: Case, outcome: Outcome) -> list[Finding]:
        # Through the package, so that the rules and onnx are imported on the thread, and only after a failure.
        return await off_loop(lambda: diagnostics.explain_outcome(case, outcome, self._library, self._devices))

    async def record(self, case: Case, outcome: Outcome, *, safety_checks: bool, is_private: bool) -> str | None:
        if self._last_run is None or (is_private and outcome.status == "ok"):
            return None
        run = Run(case=case, outcome=outcome, guarded=safety_checks, is_private=is_private)
        return await off_loop(self._last_run.save, run)
