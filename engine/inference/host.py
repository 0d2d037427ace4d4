"""The model host: it runs the Cases of any number of callers in order, on a worker that it loads and unloads."""

import asyncio
import dataclasses
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from engine.base.errors import UserError, describe
from engine.case import Case, Finding, Outcome
from engine.events import BackgroundFailure, Event, Listener, Progress, ProgressEnded, ReplyGrew
from engine.inference.backend_choice import UNCHECKED
from engine.inference.execution import Execution, HostOptions, HostParts, refresh_devices
from engine.inference.outcome_builder import OutcomeBuilder, as_it_ran
from engine.inference.plan import Choice
from engine.inference.planner import Measure, Planner
from engine.inference.reply import Reply, TextDelta
from engine.inference.supervisor import Supervisor
from engine.inference.verdicts import Pairing
from engine.inference.worker_client import WorkerError
from engine.models.library import Library
from engine.prompt.options import validate
from engine.providers.device_list import DeviceList

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Reviewer:
    """Looks at each run once it has ended. This one does nothing; engine.diagnostics has those that do."""

    async def explain(self, case: Case, outcome: Outcome) -> list[Finding]:
        """Return the known causes of a run that failed."""
        return []

    async def record(self, case: Case, outcome: Outcome, *, safety_checks: bool, is_private: bool) -> str | None:
        """Keep the run for a later report. Return a notice for the user if that was not possible."""
        return None


class ModelHost:
    """Owns one worker and the queue in front of it. Chat shares one host, and the lab makes hosts of its own.

    A caller follows its own reply through `Reply`. The `listener` hears of the host as a whole: what is loaded, the
    worker's log, and the progress of whichever reply is running. If it raises an exception while a reply runs, that
    reply is stopped and its caller gets the exception. The replies after it are not affected.
    """

    def __init__(
        self,
        library: Library,
        devices: DeviceList,
        listener: Listener = lambda _: None,
        reviewer: Reviewer | None = None,
    ) -> None:
        self.options = HostOptions()
        self.choice = Choice("", "")  # of the model that is loaded, or was last asked for
        self.replies: list[Reply] = []  # those that run or wait, in the order in which they are served
        self._running: Reply | None = None
        self._listener, self._reviewer = listener, reviewer or Reviewer()
        self._supervisor = Supervisor(self._tell, self._on_idle_crash, lambda: self.preload(self.choice))
        self._parts = HostParts(devices, Planner(library, devices), self._supervisor, self.options, self._tell)
        self._turn = asyncio.Lock()  # which serves those who wait for it in order
        self._queue: set[asyncio.Task[None]] = set()  # all that runs or waits for its turn
        self._preloading: asyncio.Task[None] | None = None
        self._latest: Execution | None = None  # the one that `choice` comes from
        self._afterwork: set[asyncio.Task[Any]] = set()
        self._submitted = 0
        self._idle_limit_s: float | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def worker_pid(self) -> int | None:
        """The process id of the worker, while there is one."""
        return self._supervisor.worker_pid

    def submit(
        self,
        case: Case,
        *,
        force: bool = False,
        safety_checks: bool = True,
        is_private: bool = False,
        is_errand: bool = False,
    ) -> Reply:
        """Queue a Case behind those that were submitted before it, and return its reply at once.

        `force` loads the model in spite of the check's warnings. Without `safety_checks`, the Case runs exactly as
        written, even if that kills the worker. The text of a run that `is_private` never reaches the disk. A run that
        `is_errand` is the app's own, such as a title: the listener hears nothing of its progress, and it becomes the
        last run only if it fails. Options that can never work raise a UsageError here.
        """
        validate(case.options)
        case = replace(case, runtime=case.runtime or self.options.runtime)
        choice = Choice.of(case, force)
        if self._preloading and choice != self.choice:
            self._preloading.cancel()
        self._submitted += 1
        reply = Reply(case, Execution(self._parts, choice, case, safety_checks=safety_checks), is_errand)

        async def conclude() -> Outcome:
            if not reply.has_begun or (is_errand and reply.so_far().status == "ok"):  # the last run keeps its place
                return reply.so_far()
            return await self._review(case, reply.execution.builder, safety_checks=safety_checks, is_private=is_private)

        work = self._enqueue(self._execute(reply.execution, reply))
        self.replies.append(reply)
        work.add_done_callback(lambda _: self.replies.remove(reply))
        self._keep(reply.start(work, conclude))
        return reply

    async def run(self, case: Case, *, force: bool = False, safety_checks: bool = True) -> Outcome:
        """Submit a Case and wait for its Outcome, without streaming. Cancelling this stops the reply."""
        async with self.submit(case, force=force, safety_checks=safety_checks) as reply:
            return await reply.outcome

    async def measure(self, case: Case) -> Measure:
        """Count a Case's prompt at once, whatever is running, or raise the error that its reply would."""
        case = replace(case, runtime=case.runtime or self.options.runtime)
        return await self._parts.planner.measure(case, self.worker_pid)

    async def context_of(self, choice: Choice) -> int:
        """Return the context that a model gets when it is loaded."""
        choice = dataclasses.replace(choice, runtime=choice.runtime or self.options.runtime)
        return await self._parts.planner.context_of(choice, self.worker_pid)

    def preload(self, choice: Choice) -> None:
        """Load a model in the background, so that the next message starts at once. A failure arrives as an event."""
        if self._preloading:
            self._preloading.cancel()
        self.choice = dataclasses.replace(choice, runtime=choice.runtime or self.options.runtime)
        self._preloading = self._enqueue(self._preload(self.choice, self._submitted))

    def pairing(self) -> Pairing:
        """Return what is known of the latest run's model on its device. This waits for the disk."""
        if self._latest is None or (target := self._latest.builder.target) is None:
            raise UserError("No model is loaded.")
        return target.pairing()

    def awaits_check(self) -> bool:
        """Return whether the latest run used GenAI only because engine.lab.spot_check has not tried `direct` yet."""
        return self._latest is not None and self._latest.builder.backend == UNCHECKED

    def unload_when_idle(self, after_s: float | None) -> None:
        """From now on, unload the model once nothing has used it for this long. None keeps it loaded."""
        self._idle_limit_s = after_s
        self._restart_idle_timer()

    async def unload(self) -> None:
        """Stop every reply that runs or waits, and return once the worker is gone and its memory is free."""
        for work in self._queue:
            if not work.cancelling():
                work.cancel()
        async with self._turn:
            await self._supervisor.unload()

    async def release(self, model: str) -> None:
        """Unload a model if it is the one that this host has, so that its files can be removed or replaced."""
        if self.choice.model.casefold() == model.casefold():
            await self.unload()

    async def close(self) -> None:
        """Unload the model, and wait until every reply has its Outcome."""
        self.unload_when_idle(None)
        await self.unload()
        if self._afterwork:
            await asyncio.wait(self._afterwork)

    async def refresh_devices(self) -> None:
        """List the devices again if the system says that they changed."""
        await refresh_devices(self._parts.devices, self._tell)

    def _enqueue(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self._queue.discard(task)
            self._restart_idle_timer()

        task = asyncio.create_task(work)
        self._queue.add(task)
        task.add_done_callback(on_done)
        self._restart_idle_timer()
        return task

    def _keep(self, task: asyncio.Task[T]) -> None:
        """Hold on to a task that needs no worker, so that `close` can wait for it."""
        self._afterwork.add(task)
        task.add_done_callback(self._afterwork.discard)

    async def _execute(self, execution: Execution, reply: Reply | None = None) -> None:
        async with self._turn:
            earlier, earlier_pid = self._latest, self.worker_pid
            self.choice, self._running, self._latest = execution.choice, reply, execution
            if reply:
                reply.has_begun = True
            try:
                await execution.run()
            finally:
                self._running = None
                if earlier and earlier_pid and earlier_pid == self.worker_pid and not execution.builder.device:
                    self.choice, self._latest = earlier.choice, earlier  # it never got to replace the loaded model

    async def _preload(self, choice: Choice, submitted_before: int) -> None:
        execution = Execution(self._parts, choice, None)
        try:
            await self._execute(execution)
        except (UserError, OSError) as error:
            execution.builder.refusal = describe(error)
        # A message that was sent meanwhile meets the same failure, and reports it itself.
        if execution.builder.build().status != "ok" and self._submitted == submitted_before:
            self._report_in_background(choice, execution.builder)

    def _on_idle_crash(self, error: WorkerError) -> None:
        assert self._supervisor.worker and self._latest
        builder = OutcomeBuilder(
            self.choice.model,
            target=self._latest.builder.target,
            backend=self._latest.builder.backend,
            context_from_memory=self._latest.builder.context_from_memory,
            device=self._supervisor.in_use,
            failure=error,
            observations=self._supervisor.worker.observations(error),
        )
        self._report_in_background(self.choice, builder)

    def _report_in_background(self, choice: Choice, builder: OutcomeBuilder) -> None:
        async def report() -> None:
            outcome = await self._review(choice.as_case(), builder, safety_checks=True)
            self._tell(BackgroundFailure(outcome))

        self._keep(asyncio.create_task(report()))

    async def _review(
        self, case: Case, builder: OutcomeBuilder, *, safety_checks: bool, is_private: bool = False
    ) -> Outcome:
        outcome = builder.build()
        case = as_it_ran(case, builder)
        if outcome.status != "ok":
            _log.warning("A run ended with the status %s at the stage %s", outcome.status, outcome.stage)
            builder.findings = await self._reviewer.explain(case, outcome)
        if notice := await self._reviewer.record(
            case, builder.build(), safety_checks=safety_checks, is_private=is_private
        ):
            builder.last_notices.append(notice)
        return builder.build()

    def _tell(self, event: Event) -> None:
        """Pass an event to the running reply and to the listener. An exception never gets back into the engine."""
        if reply := self._running:
            if isinstance(event, ReplyGrew) and event.text:
                reply.deliver(TextDelta(event.text))
            elif isinstance(event, Progress | ProgressEnded):
                reply.deliver(event)
            if reply.is_errand and isinstance(event, ReplyGrew | Progress | ProgressEnded):
                return
        try:
            self._listener(event)
        except Exception as error:
            if reply:
                reply.abort(error)
            else:
                asyncio.get_running_loop().call_exception_handler({"message": "A listener failed", "exception": error})

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_limit_s is not None and not self._queue:
            self._idle_timer = asyncio.get_running_loop().call_later(self._idle_limit_s, self._on_idle_too_long)

    def _on_idle_too_long(self) -> None:
        async def unload() -> None:
            async with self._turn:
                if not self._queue:  # a Case may have arrived since the timer ran out
                    await self._supervisor.unload()

        self._keep(asyncio.create_task(unload()))
