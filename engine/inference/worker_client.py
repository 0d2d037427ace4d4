"""The app's end of the conversation with one worker process.

Every request returns or raises a WorkerError, even if the worker crashes or hangs, so no caller waits for ever.
"""

import asyncio
import dataclasses
import itertools
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from engine.base.background import off_loop
from engine.case import Crash, DeviceInUse, ExitStatus, Layer, LogLine, Status
from engine.events import GpuMemory, Listener, Logged
from engine.inference import capture, codes, watchdog
from engine.inference.outcome_text import WORKER_ENDED
from engine.inference.process import WorkerProcess
from engine.inference.worker_log import WorkerLog, classify, debug_lines
from engine.providers import usage
from engine.providers.devices import Device
from engine.providers.evidence import confirm
from engine.providers.provider import Sighting
from engine.runtimes.store import Runtime
from engine.shared_types import Binding, Severity, Stage
from engine.worker import protocol

STOP_GRACE_S = 0.3  # how long a worker may take to answer a Stop before it is killed
CHUNK_PATIENCE_S = 30.0  # the backend `direct` answers after its chunk, so it gets this long in the background
_EXIT_WAIT_S = 10.0  # a process stuck in a driver call can outlast its kill
_DEVICE_LOST = re.compile(r"887A00(05|06|07|20)", re.IGNORECASE)

Answer = TypeVar("Answer", bound=protocol.Result)
OnResponse = Callable[[protocol.Response], None]


class WorkerError(Exception):
    """A request failed: the worker reported an error, crashed or hung."""

    def __init__(self, status: Status, message: str, exit: ExitStatus | None = None, device_lost: bool = False) -> None:
        super().__init__(message)
        self.status, self.exit = status, exit
        self.device_lost = device_lost or bool(_DEVICE_LOST.search(message))
        self.notices: list[str] = []  # what the supervisor did about it, for the user


@dataclasses.dataclass(frozen=True)
class Observations:
    """What a worker was seen to do. The fields are those of an Outcome."""

    stage: Stage = "start"
    log: list[LogLine] = dataclasses.field(default_factory=list)
    libraries: dict[str, str | None] = dataclasses.field(default_factory=dict)
    layers: list[Layer] = dataclasses.field(default_factory=list)
    nodes: dict[str, int] = dataclasses.field(default_factory=dict)
    crash: Crash | None = None


class WorkerClient:
    """Starts a worker, sends it one request at a time, and keeps its log. Without a `runtime` it uses the app's own."""

    def __init__(
        self, listener: Listener, runtime: Runtime | None = None, *, capture: bool = False, minidump: Path | None = None
    ) -> None:
        self.log = WorkerLog()
        self.stage: Stage = "start"
        self.libraries: dict[str, str | None] = {}
        self.generators = 0  # how many of GenAI's generators it has made
        self.video_memory: GpuMemory | None = None  # as it last reported
        self.killed = False  # by us, as opposed to a crash
        self._listener, self._capture, self._minidump = listener, capture, minidump
        self._binding, self._greeted = Binding(), False
        self._layers: dict[str, bool] = {}
        self._stops_by_itself = False
        self._settling: asyncio.Task[None] | None = None
        self._ids = itertools.count(1)
        environment = {"ORTGENAI_ORT_VERBOSE_LOGGING": "1"} if capture else {}
        self._process = WorkerProcess(lambda text: self.note(*classify(text)), environment, runtime)
        self.exited = self._process.exited
        self.exited.add_done_callback(lambda _: usage.reported_video_bytes.pop((self.pid, self._binding.luid), None))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self.killed and not self.exited.done()

    async def load(self, request: protocol.Load, chosen: Device, devices: list[Device]) -> tuple[DeviceInUse, str]:
        """Load a model, and return the device that it is on and the runtime's version.

        Raises WrongDeviceError if the runtime used another device than the `chosen` one.
        """
        self._binding, self._stops_by_itself = request.binding, request.backend == "direct"
        await self._greet()
        self.note("app", "info", f"Worker {self.pid} loads {request.folder} on {chosen.provider}")
        loaded = await self.request(request, protocol.Loaded)
        in_use = await off_loop(confirm, chosen, Sighting(loaded.device_type, loaded.luid, self.pid), devices)
        self.note("app", "info", f"Loaded with {loaded.runtime}. {in_use.evidence}")
        return in_use, loaded.runtime

    async def request(self, request: protocol.Work, kind: type[Answer]) -> Answer:
        """Send a request and return its result. Cancelling this leaves the worker busy, so then kill it."""
        if isinstance(request, protocol.RunGraph):
            self._binding = request.binding
        await self._greet()
        request = dataclasses.replace(request, id=next(self._ids))
        self._process.send(request)
        result = await self._until_done(request.id, lambda _: None)
        assert isinstance(result, kind)
        return result

    async def generate(self, request: protocol.Generate | protocol.Embed, on_response: OnResponse) -> protocol.Finished:
        """Write a reply or make embeddings, passing each response to `on_response`.

        If the caller is cancelled or `on_response` raises, the worker is told to stop. It is killed unless it does so
        within STOP_GRACE_S, or on the backend `direct` within CHUNK_PATIENCE_S. Call `settle` before the next request.
        """
        request = dataclasses.replace(request, id=next(self._ids))
        self.generators += 1
        self.stage = "generator"
        if isinstance(request, protocol.Embed):
            self.note("app", "info", f"Embedding {len(request.texts)} texts")
        else:
            self.note("app", "info", f"Generating from {len(request.tokens)} tokens with {request.search}")
        self._process.send(request)
        try:
            finished = await self._until_done(request.id, on_response)
        except WorkerError:
            raise
        except (asyncio.CancelledError, Exception):
            await self._stop(request.id)
            raise
        assert isinstance(finished, protocol.Finished)
        return finished

    async def settle(self) -> None:
        """Wait until the worker has answered the last Stop, or has been killed for not doing so."""
        if self._settling:
            await asyncio.wait([self._settling])

    def finish_early(self, request_id: int) -> None:
        """Have a reply finish after the token that is under way."""
        self._process.send(protocol.Cancel(request_id))

    def kill(self) -> None:
        self.killed = self.killed or not self.exited.done()
        self._process.kill()

    async def wait_for_exit(self) -> None:
        await asyncio.wait([self.exited], timeout=_EXIT_WAIT_S)
        if self.exited.done():
            await self.settle()

    def note(self, source: str, severity: Severity, text: str) -> None:
        """Add a line to the worker's log."""
        self._listener(Logged(self.log.add(source, severity, text)))

    def crash_error(self) -> WorkerError:
        """Return the error for a worker that has ended by itself, and log how it ended."""
        status = codes.exit_status(self.exited.result())
        self.note("app", "error", f"The worker ended with {status}")
        return WorkerError("crash", WORKER_ENDED, status)

    def observations(self, failure: WorkerError | None) -> Observations:
        """Return what this worker has been seen to do. `failure` is how its last request ended, if it failed."""
        log, crash = self.log.lines(), None
        if failure and failure.status == "crash":
            crash = capture.crash_of(self._process.debugger and self._process.debugger.fault, capture.python_stack(log))
        unasked = capture.unasked_state(self._binding.uses_direct3d, self.stage)
        layers = capture.layers(self._layers, log, unasked) if self._capture else []
        nodes = capture.node_placement(log) if self._capture else {}
        return Observations(self.stage, log, self.libraries, layers, nodes, crash)

    async def _greet(self) -> None:
        """Wait for the worker's first message, once, and with capture on become its debugger."""
        if self._greeted:
            return
        self._greeted = True
        hello = await self._next_response()
        if not isinstance(hello, protocol.Hello) or hello.protocol != protocol.PROTOCOL_VERSION:
            raise WorkerError("error", "DML Chat was updated while it was running. Close it and open it again.")
        self._process.adopt(hello.pid)
        if self._capture and sys.platform == "win32":
            try:
                await self._process.debug(self._on_debug_output, self._minidump)
                self._layers["debugger"] = True
            except OSError as error:
                self._layers["debugger"] = False
                self.note("app", "warning", f"Could not become the worker's debugger: {error}")

    def _on_debug_output(self, text: str) -> None:
        for line in debug_lines(text):
            self.note(*line)

    async def _stop(self, request_id: int) -> None:
        self._process.send(protocol.Cancel(request_id))
        if self._stops_by_itself:
            self._settling = asyncio.create_task(self._await_stop(request_id, CHUNK_PATIENCE_S))
            await asyncio.wait([self._settling], timeout=STOP_GRACE_S)
        else:
            await self._await_stop(request_id, STOP_GRACE_S)

    async def _await_stop(self, request_id: int, patience_s: float) -> None:
        answered = False
        try:
            async with asyncio.timeout(patience_s):
                await self._until_done(request_id, lambda _: None)
            answered = True
        except (TimeoutError, WorkerError):
            self.note("app", "info", "The worker did not answer Stop in time, so it was ended")
        finally:
            if not answered:
                self.kill()

    async def _until_done(self, request_id: int, on_response: OnResponse) -> protocol.Result:
        """Read responses until the request's result. What is left over from an earlier request is not passed on."""
        while True:
            response = await self._next_response()
            self._observe(response)
            if response.id != request_id:
                continue
            if isinstance(response, protocol.Result):
                return response
            if isinstance(response, protocol.Failed):
                message, reason = response.message, response.removed_reason
                if reason:
                    message += "\nDevice removed reason: {}: {}".format(*codes.windows_code(reason))
                raise WorkerError("error", message, device_lost=bool(reason))
            on_response(response)

    def _observe(self, response: protocol.Response) -> None:
        """Take note of what a response says about the worker itself."""
        match response:
            case protocol.Entered(_, stage):
                self.stage = stage
            case protocol.Reused(_, tokens):
                self.generators -= 1
                self.note("app", "info", f"Reusing {tokens} tokens")
            case protocol.Libraries(_, versions):
                self.libraries = versions
            case protocol.Layers(_, came_on):
                self._layers |= came_on
            case protocol.Note(_, source, severity, text):
                self.note(source, severity, text)
            case protocol.VideoMemory(_, used_bytes, budget_bytes):
                self.video_memory = GpuMemory(used_bytes, budget_bytes)
                usage.reported_video_bytes[self.pid, self._binding.luid] = used_bytes
                self._listener(self.video_memory)

    async def _next_response(self) -> protocol.Response:
        responses = self._process.responses
        if (response := await self._wait_for_response() if responses.empty() else responses.get_nowait()) is None:
            raise self.crash_error()
        return response

    async def _wait_for_response(self) -> protocol.Response | None:
        """Wait for the next response, or None if the worker has ended. A worker that hangs is killed."""
        dog = watchdog.Watchdog(watchdog.limits_for(self.stage, self._binding.is_gpu), time.monotonic())
        while True:
            try:
                async with asyncio.timeout(watchdog.TICK_S):
                    return await self._process.responses.get()
            except TimeoutError:
                if self._process.responses.empty() and dog.is_hung(time.monotonic(), usage.cpu_seconds(self.pid)):
                    message = f"The worker gave no sign of progress for {dog.silent_s:.0f} s, so it was ended."
                    self.note("app", "error", message)
                    self.kill()
                    raise WorkerError("hang", message) from None
