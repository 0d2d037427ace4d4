"""Connect the widgets to the engine: hold what is selected, run intents as tasks, and relay events as signals."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, Signal

from engine.case import Case, Message, ModelRef, Options
from engine.diagnostics.fixes import Fix
from engine.errors import UserError, describe
from engine.events import DevicesChanged, Event, LibraryChanged, Progress, Reporter
from engine.models.library import Model
from engine.models.names import Precision
from engine.service import Service

_log = logging.getLogger(__name__)


class Controller(QObject):
    happened = Signal(object)  # an engine Event
    selection_changed = Signal()
    transfer_changed = Signal(object)  # the Progress of a download or a conversion, or None when it is over
    problem = Signal(str)
    report_requested = Signal(object)  # the Run to report, or None for the last one

    def __init__(self) -> None:
        super().__init__()
        self.service = Service(self._on_event)
        self.model = self.service.default_model()
        self.device = "auto"
        self.context: int | None = None  # shortened by a fix, until another model is chosen
        self.service.runner.capture = self.service.settings.values.capture
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfer: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Call once the widgets listen."""
        self.device = self.service.settings.values.device
        for problem in (self.service.settings.problem, self.service.devices.problem, *self.service.library.scan()[1]):
            if problem:
                self.problem.emit(problem)
        self.selection_changed.emit()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.service.runner.eject()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Run an intent. Whatever goes wrong is shown, never lost."""

        async def guarded() -> None:
            try:
                await work
            except (UserError, OSError) as error:
                self.problem.emit(describe(error))
            except Exception as error:
                _log.exception("Unexpected error")
                self.problem.emit(f"DML Chat has a bug: {error!r}. Please send a report.")

        task = asyncio.ensure_future(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def case(self, messages: list[Message]) -> Case:
        assert self.model
        options = Options(context=self.context)
        return Case(model=ModelRef(self.model), device=self.device, options=options, messages=messages)

    def apply(self, fix: Fix, then: Callable[[], None]) -> None:
        """`then` is called once the fix is in place, which for a download is later, or never."""
        self.context = fix.context or self.context
        if fix.pull:
            self.pull(fix.pull, then=then)
        elif fix.add:
            self.add(fix.add, then=then)
        else:
            self.select(device=fix.device)
            then()

    def set_capture(self, on: bool) -> None:
        self.service.runner.capture = on
        self.remember(capture=on)

    def select(self, *, model: str | None = None, device: str | None = None) -> None:
        if model and model != self.model:
            self.context = None
        self.model, self.device = model or self.model, device or self.device
        self.selection_changed.emit()
        self.load()
        self.remember(model=self.model, device=self.device)

    def remember(self, **settings: object) -> None:
        try:
            self.service.settings.update(**settings)
        except OSError as error:
            self.problem.emit(f"Your choice could not be saved. {describe(error)}")

    def load(self) -> None:
        if self.model:
            self.service.runner.preload(self.model, self.device)

    def eject(self) -> None:
        self.spawn(self.service.runner.eject())

    def pull(self, address: str, precision: Precision | None = None, then: Callable[[], None] = lambda: None) -> None:
        self._begin_transfer(lambda report: self.service.pull(address, self.device, report, precision=precision), then)

    def add(self, path: Path, precision: Precision | None = None, then: Callable[[], None] = lambda: None) -> None:
        self._begin_transfer(lambda report: self.service.add(path, self.device, report, precision=precision), then)

    def cancel_transfer(self) -> None:
        if self._transfer:
            self._transfer.cancel()

    def _begin_transfer(self, work: Callable[[Reporter], Awaitable[Model]], then: Callable[[], None]) -> None:
        async def transfer() -> None:
            self.transfer_changed.emit(Progress("Starting"))
            try:
                model = await work(self.transfer_changed.emit)
            finally:
                self.transfer_changed.emit(None)
            self.select(model=model.name)
            then()

        if self._transfer and not self._transfer.done():
            self.problem.emit("Another model is being fetched or converted. Wait for it, or cancel it.")
        else:
            self._transfer = self.spawn(transfer())

    def _on_event(self, event: Event) -> None:
        if isinstance(event, LibraryChanged) and not (self.model and self.service.library.get(self.model)):
            self.model = self.service.default_model()
        if isinstance(event, LibraryChanged | DevicesChanged):
            self.selection_changed.emit()
        self.happened.emit(event)
