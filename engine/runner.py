"""Run a Case and get an Outcome.

What the worker does, however badly it ends, is an Outcome. What stops a run before it reaches the worker (an unknown
model, a message that cannot fit) is a UserError.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine import protocol
from engine.background import in_thread
from engine.case import Case, Outcome
from engine.chat.options import make_safe, search_options, validate
from engine.errors import UserError, describe
from engine.events import BackgroundFailure, DevicesChanged, Idle, Listener, Progress, ReplyGrew
from engine.hardware import evidence, usage
from engine.hardware.devices import Device, DeviceList
from engine.models.folder import GenaiFolder
from engine.models.library import Library
from engine.supervisor.supervisor import MAX_RESTARTS, Placement, Supervisor
from engine.supervisor.worker import WorkerError

if TYPE_CHECKING:
    from engine.chat.prompt import Prompter

_CHUNK_TOKENS = 128
_LONG_ROPE_FROM_TOKENS = 4096


class Runner:
    def __init__(self, library: Library, devices: DeviceList, listener: Listener) -> None:
        self._library, self._devices, self._listener = library, devices, listener
        self._supervisor = Supervisor(listener, self._on_idle_crash, self._reload)
        self.capture = False  # debug layers and verbose logs, from the next load on
        self.minidump: Path | None = None
        self._lock = asyncio.Lock()
        self._turn: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[None] | None = None
        self.selection = ("", "")  # the model and the device, as last asked for
        self._prompter: tuple[Path, Prompter] | None = None

    async def run(self, case: Case, *, guarded: bool = True) -> Outcome:
        """Without chat's guards the Case runs as written, even with options that kill the runtime."""
        validate(case.options)
        if self.selection != (case.model.name, case.device) and self._loading:
            self._loading.cancel()
        outcome = Outcome(model=case.model.name)
        self._turn = asyncio.create_task(self._run(case, guarded, outcome))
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

    def preload(self, model: str, device: str) -> None:
        """Load in the background, so that the next message starts at once. A failure arrives as an event."""
        if self._loading:
            self._loading.cancel()
        self.selection = (model, device)
        self._loading = asyncio.create_task(self._preload(model, device))

    async def eject(self) -> None:
        """Stop whatever runs, and return once the worker is gone."""
        self.stop()
        if self._loading:
            self._loading.cancel()
        async with self._lock:
            await self._supervisor.eject()
            self._prompter = None

    def refresh_devices(self, *, force: bool = False) -> None:
        if self._devices.refresh(force=force):
            self._listener(DevicesChanged())

    async def _run(self, case: Case, guarded: bool, outcome: Outcome) -> None:
        async with self._exclusively():
            self.selection = (case.model.name, case.device)
            await self._attempt(case, guarded, outcome)
            if outcome.device_lost and outcome.stage == "generator":  # lost while idle, as after sleep
                outcome.reset()
                outcome.notices.append("The GPU had been reset, so the model was loaded again.")
                await self._attempt(case, guarded, outcome)

    async def _attempt(self, case: Case, guarded: bool, outcome: Outcome) -> None:
        from engine.chat.budget import prompt_for

        placement, folder = await self._place(case.model.name, case.device, outcome)
        prompter = await self._prompter_for(folder)
        if not prompter.has_template:
            outcome.notices.append("This model has no chat template, so it was given a plain transcript.")
        search = search_options(case.options, folder.config, placement.device.provider)
        if guarded:
            outcome.notices += make_safe(search, folder.config)
        context, max_tokens = search["max_length"], case.options.max_tokens
        tokens, left_out = await in_thread(lambda _: prompt_for(case, prompter, context if guarded else None))
        if left_out:
            outcome.notices.append(f"The {left_out} oldest messages no longer fit the context, and were left out.")
        outcome.context, outcome.search, outcome.prompt_tokens = context, search, len(tokens)
        end_tokens = [*folder.end_tokens, *prompter.end_tokens]
        chunk_tokens = _chunk_tokens(folder, placement.device, len(tokens))
        async with self._recording(outcome):
            await self._load(placement)
            await self._generate(
                protocol.Generate(tokens, search, end_tokens, max_tokens, chunk_tokens), prompter, outcome
            )

    async def _generate(self, request: protocol.Generate, prompter: "Prompter", outcome: Outcome) -> None:
        from engine.chat.prompt import TextStream

        stream, total = TextStream(prompter), len(request.tokens)
        outcome.device = self._supervisor.in_use

        def grow(text: str) -> None:
            outcome.text += text
            self._listener(ReplyGrew(text, outcome))

        def on_reply(reply: protocol.Reply) -> None:
            match reply:
                case protocol.Prefilled(_, done):
                    self._listener(Progress("Reading the prompt", done, total, "tokens"))
                case protocol.Token(_, token, seconds):
                    outcome.output_tokens += 1
                    if outcome.first_token_seconds is None:
                        outcome.first_token_seconds = seconds
                        self._listener(Idle())
                    elif seconds > outcome.first_token_seconds:
                        outcome.tokens_per_second = (outcome.output_tokens - 1) / (
                            seconds - outcome.first_token_seconds
                        )
                    grow(stream.push(token))

        self._listener(Progress("Reading the prompt", 0, total if request.chunk_tokens else 0, "tokens"))
        outcome.finish_reason = (await self._supervisor.generate(request, on_reply)).reason
        if outcome.finish_reason == "end" and (rest := stream.finish()):
            grow(rest)  # a reply that was cut short drops its half character instead

    async def _preload(self, model: str, device: str) -> None:
        outcome = Outcome(model=model)
        try:
            async with self._exclusively():
                placement, folder = await self._place(model, device, outcome)
                await self._prompter_for(folder)
                async with self._recording(outcome):
                    await self._load(placement)
        except (UserError, OSError) as error:
            outcome.status, outcome.error = "error", describe(error)
        if outcome.status != "ok":
            self._listener(BackgroundFailure(outcome))

    async def _place(self, name: str, choice: str, outcome: Outcome) -> tuple[Placement, GenaiFolder]:
        self.refresh_devices()
        device = self._devices.resolve(choice)
        outcome.device = evidence.unconfirmed(device)
        if choice == "auto" and device.provider == "cpu" and self._devices.expects_gpu:
            outcome.notices.append("No DirectX 12 GPU was found, so the CPU does the work.")
        model = self._library.find(name)
        outcome.model = model.name
        folder = await in_thread(lambda report: self._library.prepare(model, device.provider, report), self._listener)
        return Placement(model.name, device, _load_request(folder, device, self.capture), self.minidump), folder

    async def _prompter_for(self, folder: GenaiFolder) -> "Prompter":
        def load(_: object) -> "Prompter":
            from engine.chat.prompt import Prompter

            return Prompter(folder.path)

        if self._prompter is None or self._prompter[0] != folder.path:
            self._listener(Progress("Loading the model"))
            self._prompter = folder.path, await in_thread(load)
        return self._prompter[1]

    async def _load(self, placement: Placement) -> None:
        if not self._supervisor.holds(placement):
            self._listener(Progress("Loading the model"))
            await self._supervisor.load(placement, self._devices.devices)

    @contextlib.asynccontextmanager
    async def _exclusively(self) -> AsyncIterator[None]:
        async with self._lock:
            self._supervisor.cancel_reload()
            try:
                yield
            finally:
                self._listener(Idle())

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
            self._record_worker(outcome)

    def _record_failure(self, error: WorkerError, outcome: Outcome) -> None:
        outcome.status, outcome.error, outcome.exit = error.status, str(error), error.exit
        outcome.device_lost = error.device_lost
        if error.restarts_exhausted:
            outcome.notices.append(
                f"The worker was restarted {MAX_RESTARTS} times in a row, so it now stays off until the next message."
            )
        if error.device_lost:
            self.refresh_devices(force=True)

    def _record_worker(self, outcome: Outcome) -> None:
        if worker := self._supervisor.worker:
            worker.record(outcome)

    def _on_idle_crash(self, error: WorkerError) -> None:
        outcome = Outcome(model=self.selection[0], device=self._supervisor.in_use)
        self._record_failure(error, outcome)
        self._record_worker(outcome)
        self._listener(BackgroundFailure(outcome))

    def _reload(self) -> None:
        self.preload(*self.selection)


def _load_request(folder: GenaiFolder, device: Device, capture: bool) -> protocol.Load:
    session: dict[str, Any] = {"log_severity_level": 0} if capture else {}
    if device.provider == "cpu" and folder.config.model.decoder.session_options.intra_op_num_threads is None:
        session["intra_op_num_threads"] = usage.inference_threads()
    overlay: dict[str, Any] = {"model": {"decoder": {"session_options": session}}}
    return protocol.Load(
        str(folder.path), device.provider, device.luid_value, overlay, folder.config_for_runtime(), capture
    )


def _chunk_tokens(folder: GenaiFolder, device: Device, prompt_tokens: int) -> int | None:
    """Reading the prompt in pieces gives progress, a quick Stop and a lower peak of memory."""
    if device.provider == "dml":
        return None  # it refuses a second piece
    if folder.config.model.type.startswith("phi") and prompt_tokens > _LONG_ROPE_FROM_TOKENS:
        return None  # these choose their position encoding by the length seen so far
    return _CHUNK_TOKENS
