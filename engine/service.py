"""Builds the engine's parts and hands them out, to the window, the commands and other programs.

Service was released with its constructor, its listener's events and the methods below, so all of them keep working.
They only pass calls on. New features use the parts directly, such as `host`, and add no method here.
"""

from __future__ import annotations  # so that naming a part's type does not import that part

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from engine import chats, diagnostics, lab, models, programs, runtimes
from engine.base import paths
from engine.base.background import in_thread, off_loop
from engine.base.settings import SettingsFile
from engine.case import Case, Outcome
from engine.events import DevicesChanged, Event, Idle, LibraryChanged, Listener, ProgressEnded, Reporter
from engine.inference import Clearance, ModelHost, Preflight, ReleasedRunner
from engine.providers import Device, DeviceList, provider_of


class Service:
    """Use it as an async context manager, so that no worker is left behind. `listener` gets the engine's events."""

    def __init__(self, listener: Listener = lambda _: None) -> None:
        self._listener = listener
        self.home = paths.home()
        self.settings = SettingsFile(self.home / "settings.json")
        self.library = models.Library(models.SettingsPlace(self.settings))
        self.adapters = models.AdapterStore(paths.adapters())
        self.runtimes = runtimes.RuntimeStore(paths.runtimes())
        self.devices = DeviceList()
        self.last_run = diagnostics.LastRun(self.home)
        diagnoser = diagnostics.Diagnoser(self.library, self.devices, self.last_run)
        self.host = ModelHost(self.library, self.devices, self._on_event, diagnoser)
        self.host.options.runtime = self.settings.values.runtime
        self.embedder = ModelHost(self.library, self.devices, reviewer=diagnoser)  # so that both models stay loaded
        self.runner = ReleasedRunner(self.host)

    async def __aenter__(self) -> Self:
        await off_loop(self.sweep)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the workers and the tool servers."""
        for host in self.hosts:
            await host.close()
        for part in filter(None, map(vars(self).get, ("toolbox", "finder"))):  # only those that were ever built
            await part.close()

    @cached_property
    def finder(self) -> chats.Finder:
        """The search of collections and attachments. Its first use imports numpy, so make that off the event loop."""
        return chats.Finder(chats.Collections(self.home), self.library, self.embedder)

    @cached_property
    def toolbox(self) -> chats.Toolbox:
        return chats.Toolbox(chats.Servers(self.home))

    def aids(self, approve: chats.Approver | None = None) -> chats.Aids:
        """Build what a reply can use besides the model. The listener hears of their progress."""
        return chats.Aids(lambda: self.finder, lambda: self.toolbox, approve, self._on_event)

    @property
    def hosts(self) -> tuple[ModelHost, ModelHost]:
        """The host of the model that chats, and that of the model that makes embeddings."""
        return self.host, self.embedder

    def sweep(self) -> None:
        """Delete what killed processes left of their downloads, conversions, moves and installations."""
        models.sweep_library(self.library, self.settings)
        self.adapters.staging.sweep()
        self.runtimes.staging.sweep()

    def open_history(
        self, on_problem: Callable[[str], object] = lambda _: None, *, in_memory: bool = False
    ) -> chats.History:
        """Build the store of chats, which the caller closes. `on_problem` is told if the file had to be rescued."""
        path = None if in_memory else chats.history_path()
        return chats.History(path, on_problem, lambda chat: diagnostics.erase_copies(self.home, self.last_run, chat))

    def default_model(self) -> str | None:
        """Return the model that was chosen last, or else the first in the library that can chat."""
        names = [model.name for model in self.library.models() if not model.entry.is_encoder]
        return self.settings.values.model if self.settings.values.model in names else next(iter(names), None)

    def device(self, choice: str) -> Device:
        """Return the device that `choice` means on the release of the runtime that chat uses."""
        return self.devices.resolve(choice, plugins=runtimes.is_current(self.host.options.runtime))

    def problems(self) -> list[str]:
        """Return what is wrong with the settings, the devices or the library, for the user to hear at the start."""
        problems = [self.settings.problem, self.devices.problem, self.library.place.problem]
        return [*filter(None, problems), *self.library.scan()[1]]

    async def ask(self, case: Case, *, force: bool = False) -> Outcome:
        """Run a Case, after those that were asked before it. `force` overrides the check's warnings."""
        return await self.host.run(case, force=force)

    async def pin(self, case: Case) -> Case:
        """Return the Case with the hashes of its model's files, and the release of the runtime that it runs on."""
        case = replace(case, runtime=case.runtime or self.host.options.runtime)
        return await diagnostics.pin(case, self.library, self.devices)

    async def pull(
        self,
        address: str,
        device: str,
        report: Reporter,
        name: str | None = None,
        precision: models.Precision | None = None,
    ) -> models.Model:
        """Download a model from the hub into the library, converting it for `device` if it is a checkpoint."""
        layout = self.device(device).layout
        return await self._add_model(
            lambda r: models.pull_model(self.library, address, name, precision, layout, r), layout, report
        )

    async def add(
        self,
        path: Path,
        device: str,
        report: Reporter,
        name: str | None = None,
        precision: models.Precision | None = None,
    ) -> models.Model:
        """Add a model's folder to the library, converting it for `device` if it is a checkpoint."""
        layout = self.device(device).layout
        return await self._add_model(lambda r: self.library.add(path, name, precision, layout, r), layout, report)

    async def remove(self, name: str) -> Path:
        """Remove a model from the library, and return the folder that held it."""
        for host in self.hosts:
            await host.release(name)
        path = await off_loop(self.library.remove, name)
        self._listener(LibraryChanged())
        return path

    async def check(self, model: str, device: str, context: int | None, report: Reporter) -> Clearance:
        """Find out from a model's files whether it will load on a device."""
        chosen = self.device(device)
        found = await off_loop(self.library.find, model)
        path = await in_thread(lambda r: self.library.prepare(found, chosen.layout, r), report)
        context = context or (await off_loop(models.defaults_of, found, chosen, self.host.worker_pid)).context
        runtime = await off_loop(self.runtimes.find, self.host.options.runtime)
        return await Preflight().check(path, chosen, context, self.host.worker_pid, runtime)

    def budget_bytes(self, device: str) -> int | None:
        """Return how much memory a model could use on a device now, or None if the system does not say."""
        chosen = self.device(device)
        return provider_of(chosen).budget_bytes(chosen, self.host.worker_pid)

    async def move_library(self, folder: Path, report: Reporter) -> Path:
        """Move the library, and return its new folder."""
        for host in self.hosts:
            await host.unload()
        path = await in_thread(lambda r: models.move_library(self.library, self.settings, folder, r), report)
        self._listener(LibraryChanged())
        return path

    async def add_adapter(self, source: str, model: str | None, report: Reporter, name: str | None = None) -> str:
        """Store the LoRA adapter at a path or in a repository, and return its name. It has to fit `model`, if given."""

        def work(report: Reporter) -> str:
            base = self.library.find(model) if model is not None else None
            return models.add_adapter(self.adapters, source, base, name, report)

        saved = await in_thread(work, report)
        self._listener(LibraryChanged())
        return saved

    def remove_adapter(self, name: str) -> str:
        """Remove a stored LoRA adapter, and return its name as it was stored."""
        removed = self.adapters.remove(name)
        self._listener(LibraryChanged())
        return removed

    async def adapters_for(self, model: str) -> list[str]:
        """Return the names of the stored LoRA adapters that fit a model."""
        if not await off_loop(self.adapters.names):
            return []  # without importing onnx
        return await off_loop(lambda: models.adapters_that_fit(self.adapters, self.library.find(model)))

    async def add_runtime(self, name: str, report: Reporter, *, fetch_python: bool = False) -> runtimes.Runtime:
        """Install a release of the runtime, unless it is there."""
        return await runtimes.ensure_runtime(self.runtimes, name, report, fetch_python=fetch_python)

    async def remove_runtime(self, name: str) -> str:
        """Remove an installed release. If chat used it, chat goes back to the app's own."""
        runtime = await off_loop(self.runtimes.get, name)
        if runtime and runtime.site and runtime.name == self.host.options.runtime:
            await self.use_runtime(None)
        return await off_loop(self.runtimes.remove, name)

    async def use_runtime(self, name: str | None) -> runtimes.Runtime:
        """Have chat use this release from now on. None means the app's own."""
        runtime = await off_loop(self.runtimes.find, name)
        runtime.require_genai()
        self.host.options.runtime = runtime.name if runtime.site else None
        await off_loop(self.settings.update, runtime=self.host.options.runtime)
        await self.host.unload()
        self._listener(DevicesChanged())  # "auto" may now mean another device
        return runtime

    def lab_job(self, report: Reporter) -> lab.Job:
        """Build what one job in the lab runs its Cases through. Use it as a context manager."""
        if self.devices.refresh():
            self._listener(DevicesChanged())
        return lab.Job(self.library, self.devices, report, self.last_run.save)

    async def spell_out_norms(self, model: str, device: str, report: Reporter) -> models.Model:
        """Add a copy of a model to the library, with its fused fp16 norms replaced by plain operators in fp32."""
        layout = self.devices.resolve(device).layout
        return await self._add_model(
            lambda r: lab.copy_with_plain_norms(self.library, self.library.find(model), layout, r), layout, report
        )

    def run_to_report(self, case: Case | None = None) -> diagnostics.Run | None:
        """Return the last run, if there is one. Given a Case from a file, return a run of it exactly as written."""
        return self.last_run.to_report(case)

    def remember(self, run: diagnostics.Run) -> None:
        """Make this the run that the next report is of. If it cannot be saved, its Outcome gains a notice."""
        if (notice := self.last_run.save(run)) and run.outcome:
            run.outcome.notices.append(notice)

    async def report(
        self,
        run: diagnostics.Run | None,
        report: Reporter,
        *,
        device: str = "auto",
        repeat: bool = True,
        minidump: bool = False,
        runtime: str | None = None,
    ) -> diagnostics.Report:
        """Gather a report of a run, or without one, of the self-test on `device`. `runtime` replaces the Case's."""
        maker = diagnostics.ReportMaker(
            self.host, self.library, self.devices, self.runtimes, self.last_run, self._listener
        )
        return await maker.make(run, report, device=device, repeat=repeat, minidump=minidump, runtime=runtime)

    async def capture(self, watcher: programs.Watcher, report: Reporter) -> diagnostics.Report:
        """Run someone's own program, and gather its report."""
        await self.host.refresh_devices()
        return await diagnostics.capture_program(watcher, self.library, self.devices, self.last_run, report)

    async def check_up(self, report: Reporter) -> diagnostics.Checkup:
        """Check the installation, and run the self-test on each device."""
        await self.host.refresh_devices()
        return await diagnostics.check_up(self.devices, report)

    async def check_fully(self, report: Reporter) -> lab.FullCheck:
        """Try every GPU, provider and backend on generated models, which takes up to five minutes."""
        await self.host.unload()  # so that chat's model does not distort the figures
        await self.host.refresh_devices()
        return await lab.run_full_check(self.devices, report)

    async def install_debug_layer(
        self, source: Path | None, feed: str | None, report: Reporter
    ) -> diagnostics.DebugLayerStatus:
        """Install DirectML's debug layer from the file `source`, or else by a download from a NuGet feed."""
        await self.host.unload()
        if source:
            return await off_loop(diagnostics.install_debug_layer, source)
        return await in_thread(lambda r: diagnostics.download_debug_layer(feed, self.home / "downloads", r), report)

    async def _add_model(self, work: Callable[[Reporter], models.Model], layout: str, report: Reporter) -> models.Model:
        model = await in_thread(lambda r: models.whole(self.library, work(r), layout, r), report)
        self._listener(LibraryChanged())
        return model

    def _on_event(self, event: Event) -> None:
        self._listener(Idle() if isinstance(event, ProgressEnded) else event)
