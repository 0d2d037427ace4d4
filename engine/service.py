"""The one API that the window and the commands share."""

import contextlib
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from engine import paths, runtime
from engine.background import in_thread
from engine.case import Case, ModelRef, Outcome
from engine.diagnostics.last_run import Run, read_last_run, write_last_run
from engine.errors import UserError, describe
from engine.events import BackgroundFailure, Event, LibraryChanged, Listener, Reporter
from engine.hardware.devices import DeviceList
from engine.models.library import Library, Model
from engine.models.names import Precision
from engine.runner import Runner
from engine.settings import SettingsFile


class Service:
    def __init__(self, listener: Listener = lambda _: None) -> None:
        self.home = paths.home()
        self.settings = SettingsFile(self.home / "settings.json")
        self.library = Library(paths.models())
        self.devices = DeviceList()
        self.runner = Runner(self.library, self.devices, self._on_event)
        self._listener = listener
        self._last_run: Run | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.runner.eject()

    def default_model(self) -> str | None:
        names = [model.name for model in self.library.models()]
        return self.settings.values.model if self.settings.values.model in names else next(iter(names), None)

    async def ask(self, case: Case) -> Outcome:
        outcome = await self.runner.run(case)
        self._remember(case, outcome)
        return outcome

    async def pin(self, case: Case) -> Case:
        """Add what identifies the model's files. The options stay as they were given."""
        with contextlib.suppress(UserError):  # a Case that cannot run here is still worth saving
            device = self.devices.resolve(case.device)
            model = self.library.find(case.model.name)
            reference = await in_thread(lambda _: model.reference(device.provider))
            case = replace(case, model=reference, device=device.id if case.device == device.key else case.device)
        return replace(case, runtime=runtime.installed_version())

    async def pull(
        self, address: str, device: str, report: Reporter, name: str | None = None, precision: Precision | None = None
    ) -> Model:
        provider = self.devices.resolve(device).provider

        def work(report: Reporter) -> Model:
            from engine.models.pull import pull

            return pull(self.library, address, name, precision, provider, report)

        return self._changed(await in_thread(work, report))

    async def add(
        self, path: Path, device: str, report: Reporter, name: str | None = None, precision: Precision | None = None
    ) -> Model:
        provider = self.devices.resolve(device).provider
        return self._changed(await in_thread(lambda r: self.library.add(path, name, precision, provider, r), report))

    async def remove(self, name: str) -> Path:
        if self.runner.selection[0].casefold() == name.casefold():
            await self.runner.eject()
        path = await in_thread(lambda _: self.library.remove(name))
        self._listener(LibraryChanged())
        return path

    async def report(self, path: Path) -> None:
        from engine.diagnostics.report import write_report

        run = self._last_run or read_last_run(self.home)
        await in_thread(lambda _: write_report(path, self.devices.devices, run))

    def _changed(self, model: Model) -> Model:
        self._listener(LibraryChanged())
        return model

    def _remember(self, case: Case, outcome: Outcome) -> None:
        self._last_run = Run(case=case, outcome=outcome)
        try:
            write_last_run(self.home, self._last_run)
        except OSError as error:  # a full disk must not cost the reply
            outcome.notices.append(f"This run could not be saved for a later report. {describe(error)}")

    def _on_event(self, event: Event) -> None:
        if isinstance(event, BackgroundFailure):
            model, device = self.runner.selection
            self._remember(Case(model=ModelRef(model), device=device), event.outcome)
        self._listener(event)
