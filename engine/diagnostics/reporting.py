"""Make a report from start to end: choose which run to repeat and on which runtime, then gather the result."""

import contextlib
from dataclasses import dataclass

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.diagnostics import self_test
from engine.diagnostics.last_run import LastRun, Run
from engine.diagnostics.report import Report, gather_report, report_of_program, risk_of_repeating
from engine.events import DevicesChanged, Event, Listener, Logged, Progress, ReplyGrew, Reporter
from engine.inference.backend_choice import on_named_release
from engine.inference.host import ModelHost
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.runtimes.install import ensure_runtime
from engine.runtimes.releases import for_bare_graph
from engine.runtimes.store import RuntimeStore


@dataclass(frozen=True)
class ReportMaker:
    """Makes reports for the front ends.

    `host` is chat's model host, whose model is unloaded first. `listener` receives the log of the repeated run.
    """

    host: ModelHost
    library: Library
    devices: DeviceList
    runtimes: RuntimeStore
    last_run: LastRun
    listener: Listener

    async def make(
        self, run: Run | None, report: Reporter, *, device: str, repeat: bool, minidump: bool, runtime: str | None
    ) -> Report:
        """Return a report of `run` or, if that is None, of the self-test on `device`.

        If `runtime` names a release, it is installed if necessary and used instead of the one in the Case.
        """

        def relay(event: Event) -> None:
            if isinstance(event, Progress):
                report(event)
            elif isinstance(event, ReplyGrew):
                report(Progress("Writing the reply"))
            elif isinstance(event, Logged | DevicesChanged):
                self.listener(event)

        if run and run.program:
            return await off_loop(report_of_program, run, self.devices)
        if runtime and run and run.case.graph:
            runtime = for_bare_graph(runtime)
        await self.host.unload()  # two copies of the model might not fit
        await self.host.refresh_devices()
        is_self_test = run is None
        run = run or Run(case=replace(self_test.self_test_case(device), runtime=self.host.options.runtime))
        wanted = (await ensure_runtime(self.runtimes, runtime, report)).name if runtime else run.case.runtime
        is_installed = await off_loop(self.runtimes.has, wanted)
        run = replace(run, case=replace(run.case, runtime=wanted if is_installed else None))
        notices = [] if is_installed else [f"The runtime {wanted} is not installed, so the app's own was used."]
        if runtime and (notice := on_named_release(run.case.backend, wanted)):
            run, notices = replace(run, case=replace(run.case, backend="genai")), [*notices, notice]
        with contextlib.ExitStack() as cleanup:
            library = self.library
            if is_self_test or (run.case.model.name == self_test.NAME and not library.get(self_test.NAME)):
                library = cleanup.enter_context(contextlib.closing(await off_loop(self_test.SelfTestLibrary)))
            gathered = await gather_report(run, library, self.devices, relay, repeat=repeat, minidump=minidump)
        if rerun := gathered.rerun:
            gathered = replace(gathered, rerun=replace(rerun, notices=[*rerun.notices, *notices]))
        repeated = replace(run, outcome=gathered.rerun)
        if risk_of_repeating(repeated):  # so that the next report asks before it repeats this
            await off_loop(self.last_run.save, repeated)
        return gathered
