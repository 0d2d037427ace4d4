"""The one API that the window and the commands share."""

import asyncio
import contextlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from engine.base import paths
from engine.base.background import in_thread
from engine.base.errors import UserError, describe
from engine.base.settings import SettingsFile
from engine.case import Case, Message, ModelRef, Outcome
from engine.diagnostics import debug_layer
from engine.diagnostics.explain import explain_outcome
from engine.diagnostics.last_run import Run, read_last_run, write_last_run
from engine.diagnostics.pinning import pin
from engine.events import (
    BackgroundFailure,
    DevicesChanged,
    Event,
    LibraryChanged,
    Listener,
    Logged,
    Progress,
    ReplyGrew,
    Reporter,
)
from engine.inference.host import Runner
from engine.inference.preflight import Clearance, Preflight
from engine.models.folder import open_folder
from engine.models.library import Library, Model
from engine.models.lora.store import AdapterStore, download_adapter, read_adapter
from engine.models.names import Precision
from engine.providers import usage
from engine.providers.devices import Device, DeviceList
from engine.runtimes.store import Runtime, RuntimeStore, is_own

if TYPE_CHECKING:
    from engine.diagnostics.doctor import Checkup
    from engine.diagnostics.report import Report
    from engine.lab.job import Job


class Service:
    def __init__(self, listener: Listener = lambda _: None) -> None:
        self.home = paths.home()
        self.settings = SettingsFile(self.home / "settings.json")
        self.library = Library(self.settings.library_folder)
        self.adapters = AdapterStore(paths.adapters())
        self.devices = DeviceList()
        self.runner = Runner(self.library, self.devices, self._on_event)
        self.runtimes = RuntimeStore(paths.runtimes())
        self.runner.runtime = self.settings.values.runtime
        self._listener = listener
        self._last_run: Run | None = None
        self._explaining: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.runner.eject()

    def default_model(self) -> str | None:
        names = [model.name for model in self.library.models()]
        return self.settings.values.model if self.settings.values.model in names else next(iter(names), None)

    def device(self, choice: str) -> Device:
        """What `choice` means on chat's runtime."""
        return self.devices.resolve(choice, webgpu=is_own(self.runner.runtime))

    def problems(self) -> list[str]:
        """What the user should hear at the start."""
        moved, problems = self.settings.values.library, [self.settings.problem, self.devices.problem]
        if moved and not self.library.root.is_dir():
            problems.append(f"The library's folder {moved} is not there. Connect its drive.")
        return [*filter(None, problems), *self.library.scan()[1]]

    async def ask(self, case: Case, *, force: bool = False) -> Outcome:
        case = self._on_chats_runtime(case)
        outcome = await self.runner.run(case, force=force)
        await self._conclude(case, outcome)
        return outcome

    async def pin(self, case: Case) -> Case:
        return await pin(self._on_chats_runtime(case), self.library, self.devices)

    async def pull(
        self, address: str, device: str, report: Reporter, name: str | None = None, precision: Precision | None = None
    ) -> Model:
        provider = self.device(device).layout

        def work(report: Reporter) -> Model:
            from engine.models.pull import pull_model

            return pull_model(self.library, address, name, precision, provider, report)

        return self._changed(await in_thread(work, report))

    async def add(
        self, path: Path, device: str, report: Reporter, name: str | None = None, precision: Precision | None = None
    ) -> Model:
        provider = self.device(device).layout
        return self._changed(await in_thread(lambda r: self.library.add(path, name, precision, provider, r), report))

    async def remove(self, name: str) -> Path:
        if self.runner.choice.model.casefold() == name.casefold():
            await self.runner.eject()
        path = await in_thread(lambda _: self.library.remove(name))
        self._listener(LibraryChanged())
        return path

    async def check(self, model: str, device: str, context: int | None, report: Reporter) -> Clearance:
        chosen, found = self.device(device), self.library.find(model)
        path = await in_thread(lambda report: self.library.prepare(found, chosen.layout, report), report)
        return await Preflight().check(
            path, chosen, context, self.runner.worker_pid, self.runtimes.find(self.runner.runtime)
        )

    def budget_bytes(self, device: str) -> int | None:
        return usage.budget_bytes(self.device(device), self.runner.worker_pid)

    async def move_library(self, folder: Path, report: Reporter) -> Path:
        """The old copy goes only after the new one is whole and the settings point to it."""
        if not self.settings.is_writable:
            raise UserError(f"{self.settings.problem}")
        folder = folder.expanduser().absolute()
        if any(folder.glob("[!.]*")) and folder.resolve() != self.library.root.resolve():
            folder /= "dmlchat-models"  # the library deletes folders of its own, so it never shares one
        await self.runner.eject()
        old_homes = await in_thread(lambda report: self.library.copy_to(folder, report), report)
        self.settings.update(library=str(folder))
        self.library.root = folder
        self._listener(LibraryChanged())

        def delete(_: Reporter) -> None:
            for home in old_homes:
                shutil.rmtree(home, ignore_errors=True)

        await in_thread(delete)
        return folder

    async def add_adapter(self, source: str, model: str | None, report: Reporter, name: str | None = None) -> str:
        """`source` is a path or a repository. With a `model`, an adapter that does not fit it is refused."""

        def work(report: Reporter) -> str:
            from engine.models.lora.base_model import open_base
            from engine.models.lora.mounting import fit

            path, base = Path(source).expanduser(), self.library.find(model) if model is not None else None
            if not path.exists() and (path.is_absolute() or source.startswith(".") or "/" not in source):
                raise UserError(f"There is no file or folder {source}. Check the path, or give OWNER/NAME on the hub.")
            adapter = read_adapter(path) if path.exists() else download_adapter(source, self.home / "downloads", report)
            if base:
                fit(adapter, base, open_base(open_folder(base.path)))
            return self.adapters.save(adapter, name)

        saved = await in_thread(work, report)
        self._listener(LibraryChanged())
        return saved

    def remove_adapter(self, name: str) -> str:
        removed = self.adapters.remove(name)
        self._listener(LibraryChanged())
        return removed

    async def adapters_for(self, model: str) -> list[str]:
        """The names of the stored adapters that fit."""

        def work(_: Reporter) -> list[str]:
            from engine.models.lora.base_model import open_base
            from engine.models.lora.mounting import fitting

            found = self.library.find(model)
            return list(fitting(self.adapters, found, open_base(open_folder(found.path))))

        return await in_thread(work) if self.adapters.names() else []

    async def add_runtime(self, name: str, report: Reporter, *, fetch_python: bool = False) -> Runtime:
        """Install a release, unless it is there."""

        def work(report: Reporter) -> Runtime:
            from engine.runtimes.install import install_runtime

            return install_runtime(self.runtimes, name, report, fetch_python=fetch_python)

        return self.runtimes.get(name) or await in_thread(work, report)

    async def remove_runtime(self, name: str) -> str:
        runtime = self.runtimes.get(name)
        if runtime and runtime.site and runtime.name == self.runner.runtime:
            await self.use_runtime(None)
        return await in_thread(lambda _: self.runtimes.remove(name))

    async def use_runtime(self, name: str | None) -> Runtime:
        """Have chat use this release from now on."""
        runtime = self.runtimes.find(name)
        self.runner.runtime = runtime.name if runtime.site else None
        self.settings.update(runtime=self.runner.runtime)
        await self.runner.eject()
        self._listener(DevicesChanged())  # "auto" may now mean another
        return runtime

    def lab_job(self, report: Reporter) -> "Job":
        from engine.lab.job import Job

        self.runner.refresh_devices()
        return Job(self.library, self.devices, report, self.remember)

    async def spell_out_norms(self, model: str, device: str, report: Reporter) -> Model:
        def work(report: Reporter) -> Model:
            from engine.lab.compare import copy_with_plain_norms

            return copy_with_plain_norms(
                self.library, self.library.find(model), self.devices.resolve(device).layout, report
            )

        return self._changed(await in_thread(work, report))

    def run_to_report(self, case: Case | None = None) -> Run | None:
        """A Case from a file runs as written. Without one, it is the last run, if there was any."""
        try:
            last = self._last_run or read_last_run(self.home)
        except UserError:
            last = None  # the next run replaces it, and a report without it is better than none
        if case is None:
            return last
        is_last = last is not None and (last.case.options, last.case.messages) == (case.options, case.messages)
        return Run(case=case, outcome=last.outcome if last and is_last else None, guarded=False)

    async def report(
        self,
        run: Run | None,
        report: Reporter,
        *,
        device: str = "auto",
        repeat: bool = True,
        minidump: bool = False,
        runtime: str | None = None,
    ) -> "Report":
        """Without a run, the self-test runs on `device`. `runtime` is installed, and used instead of the Case's."""
        from engine.diagnostics.report import gather_report, risk_of_repeating
        from engine.diagnostics.self_test import NAME, SelfTestLibrary, self_test_case

        def relay(event: Event) -> None:
            if isinstance(event, Progress):
                report(event)
            elif isinstance(event, ReplyGrew):
                report(Progress("Writing the reply"))
            elif isinstance(event, Logged | DevicesChanged):
                self._listener(event)

        await self.runner.eject()  # two copies of the model might not fit
        self.runner.refresh_devices()
        with contextlib.ExitStack() as cleanup:
            library = self.library
            if run is None or (run.case.model.name == NAME and not library.get(NAME)):
                library = cleanup.enter_context(contextlib.closing(await in_thread(lambda _: SelfTestLibrary())))
            run = run or Run(case=self._on_chats_runtime(self_test_case(device)))
            wanted = (await self.add_runtime(runtime, report)).name if runtime else run.case.runtime
            run = replace(run, case=replace(run.case, runtime=wanted if self.runtimes.has(wanted) else None))
            gathered = await gather_report(run, library, self.devices, relay, repeat=repeat, minidump=minidump)
        if run.case.runtime != wanted and gathered.rerun:
            gathered.rerun.notices.append(f"The runtime {wanted} is not installed, so the app's own was used.")
        repeated = Run(case=run.case, outcome=gathered.rerun, guarded=run.guarded)
        if risk_of_repeating(repeated):  # so that the next report asks first
            self.remember(repeated)
        return gathered

    async def check_up(self, report: Reporter) -> "Checkup":
        from engine.diagnostics.doctor import check_up

        self.runner.refresh_devices()
        return await check_up(self.devices, report)

    async def install_debug_layer(
        self, source: Path | None, feed: str | None, report: Reporter
    ) -> debug_layer.DebugLayerStatus:
        """From a file of the user's, or else by a download."""
        await self.runner.eject()
        if source:
            return await in_thread(lambda _: debug_layer.install_file(source))
        return await in_thread(lambda report: debug_layer.download(feed, self.home / "downloads", report), report)

    def _on_chats_runtime(self, case: Case) -> Case:
        return replace(case, runtime=case.runtime or self.runner.runtime)

    def _changed(self, model: Model) -> Model:
        self._listener(LibraryChanged())
        return model

    async def _conclude(self, case: Case, outcome: Outcome) -> None:
        if outcome.status != "ok":
            outcome.findings = await in_thread(lambda _: explain_outcome(case, outcome, self.library, self.devices))
        self.remember(Run(case=case, outcome=outcome))

    def remember(self, run: Run) -> None:
        """Make it the run that a report is of."""
        self._last_run = run
        try:
            write_last_run(self.home, run)
        except OSError as error:  # a full disk must not cost the reply
            assert run.outcome
            run.outcome.notices.append(f"This run could not be saved for a later report. {describe(error)}")

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, BackgroundFailure):
            self._listener(event)
            return
        choice = self.runner.choice
        case = Case(
            runtime=choice.runtime,
            model=ModelRef(choice.model),
            device=choice.device,
            adapter=choice.adapter,
            messages=[Message("user", "Hello")],
        )
        task = asyncio.ensure_future(self._conclude(case, event.outcome))
        self._explaining.add(task)
        task.add_done_callback(self._explaining.discard)
        task.add_done_callback(lambda _: self._listener(event))
