"""Connect the widgets to the engine: hold what is selected, run the user's actions as tasks, and relay events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Signal

from engine import models
from engine.base import UserError, describe, in_thread, off_loop
from engine.case import Backend
from engine.diagnostics import Fix
from engine.events import DevicesChanged, Event, LibraryChanged, Progress, Reporter
from engine.inference import Choice
from engine.models import Model, Precision, is_adapter
from engine.service import Service
from ui.desktop.bugs import BugCatcher

T = TypeVar("T")
LONGEST_IDLE_MINUTES = 24 * 60
WATCH_INTERVAL_S = 2.0
_MINUTE_S = 60


class Controller(QObject):
    happened = Signal(object)  # an engine Event
    selection_changed = Signal()
    adapters_changed = Signal()
    transfer_changed = Signal(object)  # the Progress of a download or a conversion, or None when it is over
    transfer_started = Signal()
    problem = Signal(str)
    suggested = Signal(str, object)  # what has become ready, and the function that switches to it
    report_requested = Signal(object)  # the Run to report, or None for the last one
    probe_requested = Signal(str)  # the path of an ONNX file, or an empty string
    lab_requested = Signal(object)  # the Run to open there
    comparison_requested = Signal()  # of the chosen GPU with the CPU, in the Lab
    closing = Signal()  # the tasks have ended

    def __init__(self) -> None:
        super().__init__()
        self.bugs = BugCatcher()
        self.service = Service(self._on_event)
        settings = self.service.settings.values
        self.service.host.options.capture = settings.capture
        self.library_models = self.service.library.models()  # as last read, so that no widget waits for the disk
        self.model: str | None = settings.model
        self.device, self.context, self.adapter = settings.device, settings.context, settings.adapter
        self._missing: tuple[str, str | None] | None = None  # the chosen model and adapter, while the model is gone
        self._follow_library()
        self.stored_adapters: list[str] = []
        self.adapters: list[str] = []  # those of them that fit the model
        self.force = False  # load in spite of the check's warnings, until another model or device is chosen
        self.before_closing: list[Callable[[], Awaitable[None]]] = []  # awaited while the tasks still run
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfer: asyncio.Task[None] | None = None
        self._reading_library: asyncio.Task[None] | None = None
        self._model_may_be_gone = False
        self._apply_idle_limit()

    @property
    def models(self) -> list[Model]:
        """Those of the library's models that can chat."""
        return [model for model in self.library_models if not model.entry.is_encoder]

    def start(self) -> None:
        """Tell the widgets what is selected, and the user what is wrong. Call this once the widgets listen."""
        if problems := dict.fromkeys([*self.service.problems(), *self._about_missing_model()]):
            self.problem.emit("\n".join(problems))
        self._announce()
        self.spawn(self._watch_library())

    async def close(self) -> None:
        """Save what is unsaved, end every task, and end the worker."""
        while self.before_closing:
            await self.before_closing.pop()()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.closing.emit()
        await self._save_settings()
        await self.service.close()
        self.bugs.close()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Run one of the user's actions as a task. Whatever goes wrong is shown, and never lost."""

        async def run_and_report() -> None:
            try:
                with self.reporting():
                    await work
            except Exception as error:
                self.bugs.report(error)

        task = asyncio.ensure_future(run_and_report())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # in case it was cancelled before it began
        return task

    def spawn_instead(
        self, earlier: asyncio.Task[None] | None, work: Coroutine[Any, Any, object]
    ) -> asyncio.Task[None]:
        """Cancel an earlier task and spawn another, so that a slow old answer never replaces a newer one."""
        if earlier:
            earlier.cancel()
        return self.spawn(work)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Show an error that the user can put right, instead of raising it."""
        try:
            yield
        except (UserError, OSError) as error:
            self.problem.emit(describe(error))

    def select(self, *, model: str | None = None, device: str | None = None) -> None:
        model, device = model or self.model, device or self.device
        self.force = self.force and (model, device) == (self.model, self.device)
        self.adapter = self.adapter if model == self.model else None
        self.model, self.device = model, device
        self._missing = None if model else self._missing
        self._announce()
        self.load()
        self.remember(device=device, **({"model": model, "adapter": self.adapter} if model else {}))

    def select_both(self, model: str, adapter: str | None) -> None:
        self.force = self.force and model == self.model
        self.model = model
        self.select_adapter(adapter)

    def select_adapter(self, name: str | None) -> None:
        self.adapter = name
        self.select()

    def set_context(self, tokens: int | None) -> None:
        """Set the context for every model, or with None leave each its own default."""
        self.context = tokens
        self.selection_changed.emit()
        self.remember(context=self.context)

    def set_capture(self, on: bool) -> None:
        self.service.host.options.capture = on
        self.remember(capture=on)

    @property
    def backend(self) -> Backend:
        return self.service.settings.values.backend

    def set_backend(self, backend: Backend) -> None:
        self.remember(backend=backend)
        if self.service.host.worker_pid:
            self.load()

    def set_idle_minutes(self, minutes: int) -> None:
        self.remember(idle_minutes=minutes)
        self._apply_idle_limit()

    def apply(self, fix: Fix, then: Callable[[], None]) -> None:
        """Apply a failure card's fix, and call `then` once it is in place. If a download fails, that is never."""

        def use(model: Model) -> None:
            if self.model in (failed_model, model.name, None):
                self.select(model=model.name)
                then()
            else:  # the user has chosen another model while this one was being fetched
                self.offer_model(model)

        failed_model, self.force = self.model, self.force or fix.force
        if fix.context:
            self.set_context(fix.context)
        if address := fix.pull:
            self.begin_transfer(lambda report: self.service.pull(address, self.device, report), use)
        elif folder := fix.add:
            self.begin_transfer(lambda report: self.service.add(folder, self.device, report), use)
        elif name := fix.repair:
            self.begin_transfer(lambda report: self._repair(name, report), use)
        else:
            self.select(device=fix.device)
            then()

    def remember(self, **settings: object) -> None:
        """Change settings at once, and save them in the background."""
        self.service.settings.change(**settings)
        self.spawn(self._save_settings())

    def load(self) -> None:
        if self.model:
            chosen = self.model, self.device, self.adapter, self.context, self.force
            quick_prefill = self.service.settings.values.quick_prefill
            self.service.host.preload(Choice(*chosen, backend=self.backend, quick_prefill=quick_prefill))

    def eject(self) -> None:
        self.spawn(self.service.host.unload())

    def pull(self, address: str, precision: Precision | None = None) -> None:
        self.begin_transfer(
            lambda report: self.service.pull(address, self.device, report, precision=precision), self.offer_model
        )

    def add(self, path: Path, precision: Precision | None = None) -> None:
        if is_adapter(path):
            self.add_adapter(str(path))
        else:
            self.begin_transfer(
                lambda report: self.service.add(path, self.device, report, precision=precision), self.offer_model
            )

    def add_adapter(self, source: str) -> None:
        def suggest(name: str) -> None:
            if model:
                self.suggested.emit(f"The adapter {name} is ready for {model}.", lambda: self.select_both(model, name))

        model = self.model
        self.begin_transfer(lambda report: self.service.add_adapter(source, model, report), suggest)

    def remove_adapter(self, name: str) -> None:
        async def remove() -> None:
            await off_loop(self.service.adapters.remove, name)
            self._on_event(LibraryChanged())

        self.spawn(remove())

    def move_library(self, folder: Path) -> None:
        self.begin_transfer(lambda report: self.service.move_library(folder, report), lambda _: None)

    def repair(self, name: str) -> None:
        self.begin_transfer(lambda report: self._repair(name, report), self.offer_model)

    def change_library(self, work: Callable[[Reporter], object]) -> None:
        """Run one of the engine's blocking jobs on the library, and show the library as it is afterwards."""
        self.begin_transfer(lambda report: in_thread(work, report), lambda _: self._on_event(LibraryChanged()))

    def cancel_transfer(self) -> None:
        if self._transfer:
            self._transfer.cancel()

    @property
    def is_transferring(self) -> bool:
        return self._transfer is not None and not self._transfer.done()

    def begin_transfer(self, work: Callable[[Reporter], Awaitable[T]], on_done: Callable[[T], None]) -> None:
        """Run a long job on the library, such as a download, with its progress shown. One runs at a time."""

        async def transfer() -> None:
            show = self.transfer_changed.emit
            self.transfer_started.emit()
            show(Progress("Starting"))
            notices: list[str] = []
            try:
                result = await work(lambda step: notices.append(step.label) if step.is_notice else show(step))
            finally:
                show(None)
            on_done(result)
            if notices:
                self.problem.emit("\n".join(notices))

        if self.is_transferring:
            self.problem.emit("Another download or conversion is still running. Wait for it, or cancel it.")
        else:
            self._transfer = self.spawn(transfer())

    def offer_model(self, model: Model) -> None:
        """Offer a model that has just arrived. It is selected unasked only if it replaces no other."""
        if model.entry.is_encoder:  # the Library shows it, and there is nothing to select
            return
        if self.model in (None, model.name):
            self.select(model=model.name)
        else:
            self.suggested.emit(f"{model.name} is ready.", lambda: self.select(model=model.name))

    async def _repair(self, name: str, report: Reporter) -> Model:
        service, layout = self.service, self.service.device(self.device).layout
        for host in service.hosts:
            await host.release(name)  # Windows cannot replace the files of a loaded model
        model = await in_thread(lambda report: models.repair_model(service.library, name, layout, report), report)
        self._on_event(LibraryChanged())
        return model

    async def _watch_library(self) -> None:
        """Notice what other processes do to the library and the adapters. Change events miss network drives."""

        def look() -> object:
            return service.library.root, service.library.models(), service.adapters.names()

        service, known = self.service, self.library_models
        await off_loop(service.sweep)
        seen = await off_loop(look)
        if known != await off_loop(service.library.models):
            self._on_event(LibraryChanged())
        while True:
            await asyncio.sleep(WATCH_INTERVAL_S)
            with contextlib.suppress(OSError):
                if seen != (seen := await off_loop(look)):
                    self._on_event(LibraryChanged())

    def _follow_library(self) -> None:
        """Let go of the chosen model while it is not in the library. No other model ever takes its place unasked."""
        names = [model.name for model in self.models]
        if self.model and self.model not in names:
            self._missing, self.model, self.adapter = (self.model, self.adapter), None, None
        elif self._missing and self._missing[0] in names:
            (self.model, self.adapter), self._missing = self._missing, None
        elif not self.model and not self._missing:
            self.model, self.adapter = next(iter(names), None), None

    def _about_missing_model(self) -> list[str]:
        if problem := self._missing and self.service.library.place.problem:
            return [problem]
        if self._missing and self.models:
            return [f"{self._missing[0]} is not in your library any more. Choose another model at the top."]
        return []

    async def _save_settings(self) -> None:
        settings = self.service.settings
        known_problem = settings.problem
        try:
            await off_loop(settings.save)
        except OSError as error:
            self.problem.emit(f"Your choice could not be saved. {describe(error)}")
        if settings.problem and settings.problem != known_problem:
            self.problem.emit(settings.problem)

    def _announce(self, *, library_changed: bool = False) -> None:
        self.selection_changed.emit()
        self._model_may_be_gone |= library_changed
        self._reading_library = self.spawn_instead(self._reading_library, self._read_library())

    async def _read_library(self) -> None:
        """List the models and the adapters again, and let go of a selected one that has been removed."""
        service, before = self.service, (self.library_models, self.model)
        self.library_models = await off_loop(service.library.models)
        if self._model_may_be_gone:
            had_model = self.model is not None
            self._follow_library()
            for problem in self._about_missing_model() if had_model else []:
                self.problem.emit(problem)
        self._model_may_be_gone = False
        if (self.library_models, self.model) != before:
            self.selection_changed.emit()
        fitting = []
        with contextlib.suppress(UserError, OSError):  # loading the model says what is wrong with it
            fitting = await service.adapters_for(self.model) if self.model else []
        self.stored_adapters, self.adapters = await off_loop(service.adapters.names), fitting
        if self.adapter and self.adapter not in self.stored_adapters:
            self.problem.emit(f"The adapter {self.adapter} has been removed, so the model answers without it.")
            self.remember(adapter=None)
            self.adapter = None
        self.adapters_changed.emit()

    def _apply_idle_limit(self) -> None:
        minutes = min(self.service.settings.values.idle_minutes, LONGEST_IDLE_MINUTES)
        for host in self.service.hosts:
            host.unload_when_idle(minutes * _MINUTE_S if minutes > 0 else None)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, LibraryChanged | DevicesChanged):
            self._announce(library_changed=isinstance(event, LibraryChanged))
        self.happened.emit(event)
