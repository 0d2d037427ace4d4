"""Connect the widgets to the engine: hold what is selected, run intents as tasks, and relay events as signals."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import QObject, QTimer, Signal

from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.diagnostics.fixes import Fix
from engine.events import DevicesChanged, Event, LibraryChanged, Progress, ProgressEnded, Reporter
from engine.inference.plan import Choice
from engine.models.library import Model
from engine.models.lora.store import is_adapter
from engine.models.names import DEFAULT_CONTEXT, Precision
from engine.service import Service

T = TypeVar("T")
LONGEST_IDLE_MINUTES = 24 * 60
_MINUTE_MS = 60_000
_log = logging.getLogger(__name__)


class Controller(QObject):
    happened = Signal(object)  # an engine Event
    selection_changed = Signal()
    adapters_changed = Signal()
    transfer_changed = Signal(object)  # the Progress of a download or a conversion, or None when it is over
    problem = Signal(str)
    report_requested = Signal(object)  # the Run to report, or None for the last one
    lab_requested = Signal(object)  # the Run to open there
    comparison_requested = Signal()  # of the chosen GPU with the CPU, in the Lab
    closing = Signal()  # the intents have ended

    def __init__(self) -> None:
        super().__init__()
        self.service = Service(self._on_event)
        settings = self.service.settings.values
        self.service.runner.capture = settings.capture
        self.model, self.device, self.context = self.service.default_model(), settings.device, settings.context
        self.adapter = settings.adapter if self.model == settings.model else None
        self.adapters: list[str] = []  # those that fit the model
        self._force = False  # until another model or device is chosen
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfer: asyncio.Task[None] | None = None
        self._is_asking = False
        self._idle_clock = QTimer(self, singleShot=True)
        self._idle_clock.timeout.connect(self._on_idle_too_long)

    def start(self) -> None:
        """Call once the widgets listen."""
        if problems := self.service.problems():
            self.problem.emit("\n".join(problems))
        self._announce()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.closing.emit()
        await self.service.runner.eject()
        self._idle_clock.stop()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Run an intent. Whatever goes wrong is shown, never lost."""

        async def guarded() -> None:
            try:
                with self.reporting():
                    await work
            except Exception as error:
                _log.exception("Unexpected error")
                self.problem.emit(f"DML Chat has a bug: {error!r}. Please send a report.")

        task = asyncio.ensure_future(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # in case that it was cancelled before it began
        return task

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Show trouble that the user can mend, instead of raising it."""
        try:
            yield
        except (UserError, OSError) as error:
            self.problem.emit(describe(error))

    async def ask(self, case: Case) -> Outcome:
        self._is_asking = True
        try:
            return await self.service.ask(case, force=self._force)
        finally:
            self._is_asking = False
            self._restart_idle_clock()

    def select(self, *, model: str | None = None, device: str | None = None) -> None:
        model, device = model or self.model, device or self.device
        self._force = self._force and (model, device) == (self.model, self.device)
        self.adapter = self.adapter if model == self.model else None
        self.model, self.device = model, device
        self._announce()
        self.load()
        self.remember(model=model, device=device, adapter=self.adapter)

    def select_adapter(self, name: str | None) -> None:
        self.adapter = name
        self.select()

    def set_context(self, tokens: int) -> None:
        self.context = None if tokens == DEFAULT_CONTEXT else tokens
        self.selection_changed.emit()
        self.remember(context=self.context)

    def set_capture(self, on: bool) -> None:
        self.service.runner.capture = on
        self.remember(capture=on)

    def set_idle_minutes(self, minutes: int) -> None:
        self.remember(idle_minutes=minutes)
        self._restart_idle_clock()

    def apply(self, fix: Fix, then: Callable[[], None]) -> None:
        """`then` is called once the fix is in place, which for a download is later, or never."""
        self._force = self._force or fix.force
        if fix.context:
            self.set_context(fix.context)
        if fix.pull:
            self.pull(fix.pull, then=then)
        elif fix.add:
            self.add(fix.add, then=then)
        else:
            self.select(device=fix.device)
            then()

    def remember(self, **settings: object) -> None:
        try:
            self.service.settings.update(**settings)
        except OSError as error:
            self.problem.emit(f"Your choice could not be saved. {describe(error)}")

    def load(self) -> None:
        if self.model:
            self.service.runner.preload(Choice(self.model, self.device, self.adapter, self.context, self._force))

    def eject(self) -> None:
        self.spawn(self.service.runner.eject())

    def pull(self, address: str, precision: Precision | None = None, then: Callable[[], None] = lambda: None) -> None:
        self._get_model(lambda report: self.service.pull(address, self.device, report, precision=precision), then)

    def add(self, path: Path, precision: Precision | None = None, then: Callable[[], None] = lambda: None) -> None:
        if is_adapter(path):
            self.add_adapter(str(path))
        else:
            self._get_model(lambda report: self.service.add(path, self.device, report, precision=precision), then)

    def add_adapter(self, source: str) -> None:
        self._begin_transfer(lambda report: self.service.add_adapter(source, self.model, report), self.select_adapter)

    def remove_adapter(self, name: str) -> None:
        async def remove() -> None:
            self.service.remove_adapter(name)

        self.spawn(remove())

    def move_library(self, folder: Path) -> None:
        self._begin_transfer(lambda report: self.service.move_library(folder, report), lambda _: None)

    def cancel_transfer(self) -> None:
        if self._transfer:
            self._transfer.cancel()

    def _get_model(self, work: Callable[[Reporter], Awaitable[Model]], then: Callable[[], None]) -> None:
        def use(model: Model) -> None:
            self.select(model=model.name)
            then()

        self._begin_transfer(work, use)

    def _begin_transfer(self, work: Callable[[Reporter], Awaitable[T]], on_done: Callable[[T], None]) -> None:
        async def transfer() -> None:
            self.transfer_changed.emit(Progress("Starting"))
            try:
                result = await work(self.transfer_changed.emit)
            finally:
                self.transfer_changed.emit(None)
            on_done(result)

        if self._transfer and not self._transfer.done():
            self.problem.emit("Something else is being fetched or converted. Wait for it, or cancel it.")
        else:
            self._transfer = self.spawn(transfer())

    def _announce(self) -> None:
        self.selection_changed.emit()
        self.spawn(self._list_adapters())

    async def _list_adapters(self) -> None:
        model, fitting = self.model, []
        with contextlib.suppress(UserError, OSError):  # loading the model says what is wrong with it
            fitting = await self.service.adapters_for(model) if model else []
        if model == self.model:
            self.adapters = fitting
            if self.adapter and self.adapter not in self.service.adapters.names():
                self.adapter = None
            self.adapters_changed.emit()

    def _restart_idle_clock(self) -> None:
        self._idle_clock.stop()
        if (minutes := min(self.service.settings.values.idle_minutes, LONGEST_IDLE_MINUTES)) > 0:
            self._idle_clock.start(minutes * _MINUTE_MS)

    def _on_idle_too_long(self) -> None:
        if not self._is_asking:
            self.eject()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._idle_clock.stop()
        elif isinstance(event, ProgressEnded):
            self._restart_idle_clock()
        if isinstance(event, LibraryChanged) and not (self.model and self.service.library.get(self.model)):
            self.model, self.adapter = self.service.default_model(), None
        if isinstance(event, LibraryChanged | DevicesChanged):
            self._announce()
        self.happened.emit(event)
