"""Talk to one worker. Every request returns or raises WorkerError, even after a crash, so no caller waits for ever."""

import asyncio
import dataclasses
import itertools
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from engine.case import Crash, ExitStatus, Outcome, Status
from engine.events import GpuMemory, Listener, Logged
from engine.inference import capture, codes, watchdog
from engine.inference.process import WorkerProcess
from engine.inference.worker_log import Log, classify, classify_debug_output, is_our_own_doing
from engine.providers import usage
from engine.runtimes.store import Runtime
from engine.worker import protocol

STOP_GRACE_S = 0.3  # how long a worker may take to answer a Stop before it is killed
_EXIT_WAIT_S = 10.0  # a process stuck in a driver call can outlast its kill
_DEVICE_LOST = re.compile(r"887A00(05|06|07|20)", re.IGNORECASE)

Answer = TypeVar("Answer", bound=protocol.Result)
OnReply = Callable[[protocol.Reply], None]


class WorkerError(Exception):
    def __init__(self, status: Status, message: str, exit: ExitStatus | None = None, device_lost: bool = False) -> None:
        super().__init__(message)
        self.status, self.exit = status, exit
        self.device_lost = device_lost or bool(_DEVICE_LOST.search(message))
        self.restarts_exhausted = False


class WorkerClient:
    def __init__(
        self, listener: Listener, runtime: Runtime | None = None, *, capture: bool = False, minidump: Path | None = None
    ) -> None:
        self.log = Log()
        self.stage: protocol.Stage = "start"
        self.libraries: dict[str, str | None] = {}
        self.generators = 0  # how many it has made
        self.killed = False  # by us
        self._listener, self._capture, self._minidump = listener, capture, minidump
        self._on_gpu = self._greeted = False
        self._layers: dict[str, bool] = {}
        self._ids = itertools.count(1)
        environment = {"ORTGENAI_ORT_VERBOSE_LOGGING": "1"} if capture else {}
        self._process = WorkerProcess(lambda text: self.note(*classify(text)), environment, runtime)
        self.exited = self._process.exited

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self.killed and not self.exited.done()

    async def load(self, request: protocol.Load) -> protocol.Loaded:
        self._on_gpu = request.provider != "cpu"
        await self._greet()
        self.note("app", "info", f"Worker {self.pid} loads {request.folder} on {request.provider}")
        return await self.request(request, protocol.Loaded)

    async def request(self, request: protocol.Work, kind: type[Answer]) -> Answer:
        """Cancelling this leaves the worker busy, so the caller must then kill it."""
        if isinstance(request, protocol.RunGraph):
            self._on_gpu = request.provider != "cpu"
        await self._greet()
        self._process.send(dataclasses.replace(request, id=next(self._ids)))
        result = await self._until_done(lambda _: None)
        assert isinstance(result, kind)
        return result

    async def generate(self, request: protocol.Generate, on_reply: OnReply) -> protocol.Finished:
        """Cancelling the caller is Stop. The worker survives it if it answers within STOP_GRACE_S."""
        request = dataclasses.replace(request, id=next(self._ids))
        self.generators += 1
        self.stage = "generator"
        self.note("app", "info", f"Generating from {len(request.tokens)} tokens with {request.search}")
        self._process.send(request)
        try:
            finished = await self._until_done(on_reply)
        except asyncio.CancelledError:
            await self._stop(request.id)
            raise
        assert isinstance(finished, protocol.Finished)
        return finished

    def wind_up(self, request_id: int) -> None:
        """Have a reply finish after the token that is under way."""
        self._process.send(protocol.Cancel(request_id))

    def kill(self) -> None:
        self.killed = self.killed or not self.exited.done()
        self._process.kill()

    async def wait_for_exit(self) -> None:
        await asyncio.wait([self.exited], timeout=_EXIT_WAIT_S)

    def note(self, source: str, severity: protocol.Severity, text: str) -> None:
        self._listener(Logged(self.log.add(source, severity, text)))

    def crash_error(self) -> WorkerError:
        status = codes.exit_status(self.exited.result())
        self.note("app", "error", f"The worker ended with {status}")
        return WorkerError("crash", "The worker process ended unexpectedly.", status)

    def record(self, outcome: Outcome) -> None:
        """Fill in what this worker was seen to do."""
        outcome.stage, outcome.log, outcome.libraries = self.stage, self.log.lines(), self.libraries
        if self._capture:
            outcome.layers = capture.layers(self._layers, self._on_gpu, outcome.log)
            outcome.nodes = capture.node_placement(outcome.log)
        if outcome.status == "crash":
            stack, fault = capture.python_stack(outcome.log), self._process.debugger and self._process.debugger.fault
            if fault:
                outcome.crash = Crash(stack, f"0x{fault.code:08X}", fault.module, f"0x{fault.offset:X}")
            elif stack:
                outcome.crash = Crash(stack)

    async def _greet(self) -> None:
        if self._greeted:
            return
        self._greeted = True
        hello = await self._next_reply()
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
        for line in filter(str.strip, text.splitlines()):
            if not is_our_own_doing(line):
                self.note(*classify_debug_output(line), line)

    async def _stop(self, request_id: int) -> None:
        self._process.send(protocol.Cancel(request_id))
        answered = False
        try:
            async with asyncio.timeout(STOP_GRACE_S):
                await self._until_done(lambda _: None)
            answered = True
        except (TimeoutError, WorkerError):
            self.note("app", "info", "The worker did not answer Stop in time, so it was ended")
        finally:
            if not answered:
                self.kill()

    async def _until_done(self, on_reply: OnReply) -> protocol.Result:
        while True:
            reply = await self._next_reply()
            if isinstance(reply, protocol.Result):
                return reply
            match reply:
                case protocol.Failed(_, message, removed_reason):
                    if removed_reason:
                        message += "\nDevice removed reason: {}: {}".format(*codes.windows_code(removed_reason))
                    raise WorkerError("error", message, device_lost=bool(removed_reason))
                case protocol.Entered(_, stage):
                    self.stage = stage
                case protocol.Rewound(_, tokens):
                    self.generators -= 1
                    self.note("app", "info", f"Reusing {tokens} tokens")
                case protocol.Libraries(_, versions):
                    self.libraries = versions
                case protocol.Layers(_, came_on):
                    self._layers |= came_on
                case protocol.Note(_, source, severity, text):
                    self.note(source, severity, text)
                case protocol.VideoMemory(_, used_bytes, budget_bytes):
                    self._listener(GpuMemory(used_bytes, budget_bytes))
            on_reply(reply)

    async def _next_reply(self) -> protocol.Reply:
        replies = self._process.replies
        if (reply := await self._wait_for_reply() if replies.empty() else replies.get_nowait()) is None:
            raise self.crash_error()
        return reply

    async def _wait_for_reply(self) -> protocol.Reply | None:
        dog = watchdog.Watchdog(watchdog.limits_for(self.stage, self._on_gpu), time.monotonic())
        while True:
            try:
                async with asyncio.timeout(watchdog.TICK_S):
                    return await self._process.replies.get()
            except TimeoutError:
                if self._process.replies.empty() and dog.is_hung(time.monotonic(), usage.cpu_seconds(self.pid)):
                    message = f"The worker gave no sign of progress for {dog.silent_s:.0f} s, so it was ended."
                    self.note("app", "error", message)
                    self.kill()
                    raise WorkerError("hang", message) from None
