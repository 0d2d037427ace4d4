"""Run a Case and get an Outcome.

What the model or the worker does, however badly it ends, is an Outcome. What is wrong with the request (an unknown
name, an adapter that does not fit, a message that is too long) is a UserError.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.events import AdapterInUse, BackgroundFailure, DevicesChanged, Listener, Progress, ProgressEnded, ReplyGrew
from engine.inference.plan import Choice, Plan, Planner
from engine.inference.supervisor import MAX_RESTARTS, Placement, Supervisor
from engine.inference.worker_client import WorkerError
from engine.models.library import Library
from engine.prompt.options import validate
from engine.prompt.stops import StopFilter
from engine.providers import evidence
from engine.providers.devices import DeviceList
from engine.worker import protocol


class Runner:
    def __init__(self, library: Library, devices: DeviceList, listener: Listener) -> None:
        self._devices, self._listener = devices, listener
        self._planner = Planner(library, devices, listener)
        self._supervisor = Supervisor(listener, self._on_idle_crash, lambda: self.preload(self.choice))
        self.capture = False  # debug layers and verbose logs, from the next load on
        self.adjust: Callable[[protocol.Generate], protocol.Generate] = lambda request: request  # for measurements
        self.runtime: str | None = None  # for a preload that names none
        self.minidump: Path | None = None
        self.choice = Choice("", "")  # as last asked for
        self._lock = asyncio.Lock()
        self._turn: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[None] | None = None

    @property
    def worker_pid(self) -> int | None:
        worker = self._supervisor.worker
        return worker.pid if worker and worker.alive else None

    async def run(self, case: Case, *, guarded: bool = True, force: bool = False) -> Outcome:
        """`force` overrides the check's warnings. Unguarded, the Case runs as written, whatever that kills."""
        validate(case.options)
        choice = Choice.of(case, force)
        if choice != self.choice and self._loading:
            self._loading.cancel()
        outcome = Outcome(model=case.model.name)
        self._turn = asyncio.create_task(self._run(choice, case, guarded, outcome))
        try:
            await self._turn
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            outcome.finish_reason = "stopped"
        return outcome

    def stop(self) -> None:
        """Make `run` return with the reply so far."""
        if self._turn and not self._turn.cancelling():
            self._turn.cancel()

    def preload(self, choice: Choice) -> None:
        """Load in the background, so that the next message starts at once. A failure arrives as an event."""
        if self._loading:
            self._loading.cancel()
        self.choice = choice = dataclasses.replace(choice, runtime=choice.runtime or self.runtime)
        self._loading = asyncio.create_task(self._preload(choice))

    async def eject(self) -> None:
        """Stop whatever runs, and return once the worker is gone."""
        self.stop()
        if self._loading:
            self._loading.cancel()
        async with self._lock:
            await self._supervisor.eject()

    def refresh_devices(self, *, force: bool = False) -> None:
        if self._devices.refresh(force=force):
            self._listener(DevicesChanged())

    async def _preload(self, choice: Choice) -> None:
        outcome, turn = Outcome(model=choice.model), self._turn
        try:
            await self._run(choice, None, True, outcome)
        except (UserError, OSError) as error:
            outcome.status, outcome.error = "error", describe(error)
        if outcome.status != "ok" and self._turn is turn:  # a message sent meanwhile reports the failure itself
            self._listener(BackgroundFailure(outcome))

    async def _run(self, choice: Choice, case: Case | None, guarded: bool, outcome: Outcome) -> None:
        """Without a `case`, this only loads."""
        async with self._lock:
            self._supervisor.cancel_reload()
            self.choice = choice
            try:
                plan = await self._attempt(choice, case, guarded, outcome)
                if not guarded:
                    return
                if outcome.device_lost and outcome.stage == "generator":  # lost while idle, as after sleep
                    outcome.reset("The GPU had been reset, so the model was loaded again.")
                    await self._attempt(choice, case, guarded, outcome)
                elif plan and _could_not_switch(plan, outcome):
                    await self._attempt_with_constants(plan, choice, case, guarded, outcome)
            finally:
                self._listener(ProgressEnded())

    async def _attempt_with_constants(
        self, plan: Plan, choice: Choice, case: Case | None, guarded: bool, outcome: Outcome
    ) -> None:
        pairing = (plan.model, plan.device.key)
        self._planner.needs_constants.add(pairing)
        outcome.reset("This GPU did not take a switchable adapter, so each change of adapter loads the model again.")
        await self._attempt(choice, case, guarded, outcome)
        if outcome.status != "ok":  # so the adapter was not to blame
            self._planner.needs_constants.discard(pairing)
            outcome.notices.pop(0)

    async def _attempt(self, choice: Choice, case: Case | None, guarded: bool, outcome: Outcome) -> Plan | None:
        self._supervisor.cancel_reload()
        self.refresh_devices()
        plan = await self._planner.plan(choice, outcome, checked=guarded, capture=self.capture, pid=self.worker_pid)
        if plan is None:
            await self._supervisor.eject()  # or else the panel would show a model that is no longer the chosen one
            return None
        request = await plan.request(case, guarded, outcome) if case else None
        async with self._recording(outcome):
            placement = Placement(plan.model, plan.device, plan.runtime, plan.load, self.minidump)
            if not self._supervisor.holds(placement):
                self._listener(Progress("Loading the model"))
                await self._supervisor.load(placement, self._devices.devices)
            outcome.device = self._supervisor.in_use
            await self._supervisor.activate(plan.activation)
            outcome.adapter = plan.mount.adapter
            self._listener(AdapterInUse(plan.mount.adapter, as_constants=not plan.mount.switchable))
            if case and request:
                await self._generate(self.adjust(request), plan, case, outcome)
        return plan

    async def _generate(self, request: protocol.Generate, plan: Plan, case: Case, outcome: Outcome) -> None:
        from engine.prompt.prompter import TextStream

        is_continued = bool(case.messages) and case.messages[-1].role == "assistant"
        stream = TextStream(plan.prompter, after=request.tokens[-1:] if is_continued else [])
        stopper, total = StopFilter(case.options.stop), len(request.tokens)

        def grow(text: str) -> None:
            outcome.text += text
            self._listener(ReplyGrew(text, outcome))

        def on_reply(reply: protocol.Reply) -> None:
            match reply:
                case protocol.Prefilled(_, done):
                    self._listener(Progress("Reading the prompt", done, total, "tokens"))
                case protocol.Token(_, token, seconds) if not stopper.reached:
                    outcome.output_tokens += 1
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = seconds
                        self._listener(ProgressEnded())
                    elif (decoding_s := seconds - outcome.first_token_seconds) > 0:
                        outcome.tokens_per_second = (outcome.output_tokens - 1) / decoding_s
                    grow(stopper.push(stream.push(token)))
                    if stopper.reached and self._supervisor.worker:
                        self._supervisor.worker.wind_up(reply.id)

        self._listener(Progress("Reading the prompt", 0, total if request.chunk_tokens else 0, "tokens"))
        try:
            reason = (await self._supervisor.generate(request, on_reply)).reason
            outcome.finish_reason = "stop_string" if stopper.reached else reason
        finally:
            # A reply that was cut short drops its half character.
            if rest := stopper.push(stream.finish() if outcome.finish_reason == "end" else "") + stopper.finish():
                grow(rest)

    @contextlib.asynccontextmanager
    async def _recording(self, outcome: Outcome) -> AsyncIterator[None]:
        try:
            yield
        except WorkerError as error:
            self._record_failure(error, outcome)
            if self._supervisor.worker:
                await self._supervisor.worker.wait_for_exit()  # its last lines of log come on another pipe
        except evidence.WrongDeviceError as error:
            outcome.status, outcome.error, outcome.device = "error", str(error), error.seen
        finally:
            if self._supervisor.worker:
                self._supervisor.worker.record(outcome)

    def _record_failure(self, error: WorkerError, outcome: Outcome) -> None:
        outcome.status, outcome.error, outcome.exit = error.status, str(error), error.exit
        outcome.device_lost = error.device_lost
        if error.restarts_exhausted:
            outcome.notices.append(
                f"The worker was restarted {MAX_RESTARTS} times in a row, so it now stays off until the next message."
            )
        if error.device_lost:
            self.refresh_devices(force=True)

    def _on_idle_crash(self, error: WorkerError) -> None:
        assert self._supervisor.worker
        outcome = Outcome(model=self.choice.model, runtime=self.choice.runtime, device=self._supervisor.in_use)
        self._record_failure(error, outcome)
        self._supervisor.worker.record(outcome)
        self._listener(BackgroundFailure(outcome))


def _could_not_switch(plan: Plan, outcome: Outcome) -> bool:
    """Switching adapters on a GPU is untested upstream, so any failure before the first token may be its doing."""
    if not plan.mount.switchable or plan.device.provider == "cpu" or outcome.device_lost or outcome.output_tokens:
        return False
    return outcome.status == "error" or (outcome.status == "crash" and outcome.stage in ("load", "adapter"))
