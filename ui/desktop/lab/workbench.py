"""The state that the Lab's tabs share."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QObject, Signal

from engine.base import UserError, describe, in_thread
from engine.case import Case
from engine.diagnostics import Run
from engine.events import Progress
from engine.lab import Choices, Job, ModelNotHereError, Subject, as_it_ran, locate_case, open_subject, why_not_here
from ui.desktop.controller import Controller

Work = Callable[[Job], Awaitable[object]]


class Workbench(QObject):
    """Holds the open Case and the user's overrides for it, and runs the Lab's jobs, one at a time."""

    opened = Signal()  # `subject` is now another Case or report
    progressed = Signal(object)  # a Progress, or None when the job is over
    noticed = Signal(str)  # a notice or an error to show, or an empty string to clear it
    fetch_offered = Signal(str, object)  # a repository, and what to call if the user agrees

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller
        self.subject: Subject | None = None
        self.choices, self.repeat = Choices(), 1
        self.is_busy = False
        self._task: asyncio.Task[None] | None = None
        self._next: Work | None = None

    def open(self, path: Path) -> None:
        """Open a Case file or a report."""

        async def read(_: Job) -> None:
            self.show(await in_thread(lambda _: open_subject(path)))

        self.begin(read)

    def open_run(self, run: Run) -> None:
        """Open one of this app's own runs, such as a reply in a chat."""

        async def show(_: Job) -> None:
            case = replace(run.case, runtime=run.case.runtime or (run.outcome.runtime if run.outcome else None))
            self.show(
                Subject(
                    "The last run" if run.program or case.graph else "A run from your chat",
                    as_it_ran(case, run.outcome),
                    run.outcome,
                )
            )

        self.begin(show)

    def begin(self, work: Work) -> None:
        """Start `work` as the Lab's job. If another job is still running, tell the user so instead."""

        async def run() -> None:
            try:
                await self.controller.service.host.refresh_devices()
                with self.controller.service.lab_job(self.progressed.emit) as job:
                    await work(job)
            except (UserError, OSError) as error:
                self.noticed.emit(describe(error))

        if self.is_busy:
            self.noticed.emit("Another job is running in the Lab. Wait for it, or cancel it.")
            return
        self.is_busy = True
        self.noticed.emit("")
        self.progressed.emit(Progress("Starting"))
        self._task = self.controller.spawn(run())
        self._task.add_done_callback(self._on_done)

    def begin_with_case(
        self, work: Callable[[Job, Case], Awaitable[object]], fetch: ModelNotHereError | None = None
    ) -> None:
        """Start a job that gets the open Case, with its model and device found on this computer.

        If the model is missing, offer to download it. When the user agrees, this is called again with that error as
        `fetch`, and the job begins with the download.
        """

        async def located(job: Job) -> None:
            assert self.subject
            obstacle = why_not_here(job, self.subject.expected)
            if fetch and fetch.source:
                device = self.choices.device or "auto"
                await self.controller.service.pull(fetch.source, device, job.report, precision=fetch.precision)
            try:
                case, notices = await locate_case(job, self.subject, self.choices)
            except ModelNotHereError as error:
                if error.source and not fetch:
                    self.fetch_offered.emit(error.source, partial(self.begin_with_case, work, error))
                raise UserError(
                    f"{error.problem} Choose another in the Model list of this Case, or choose its folder there."
                ) from error
            self.noticed.emit("\n".join(filter(None, [obstacle, *notices])))
            await work(job, case)

        self.begin(located)

    def then(self, work: Work) -> None:
        """Start `work` once the current job has ended, unless that job is cancelled."""
        self._next = work

    def new_folder(self, kind: str) -> Path:
        """Return a path in the data folder for a job's files, named after the time. The folder is not created here."""
        return self.controller.service.home / "lab" / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def show(self, subject: Subject) -> None:
        """Make this the open Case."""
        self.subject, self.choices = subject, Choices()
        self.opened.emit()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self.is_busy = False
        self.progressed.emit(None)
        work, self._next = self._next, None
        if work and not task.cancelled():
            self.begin(work)
