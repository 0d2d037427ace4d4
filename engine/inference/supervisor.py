"""Keep the right model loaded on the right device, and decide when a worker is replaced.

A worker keeps one DirectML device for life, and freeing a model there breaks any other. So every change of model
or device is a new worker. The caller makes one call at a time.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.base.background import in_thread
from engine.case import DeviceInUse
from engine.events import GpuMemory, Listener, ModelLoaded, ModelUnloaded
from engine.inference.worker_client import OnReply, WorkerClient, WorkerError
from engine.providers import evidence, usage
from engine.providers.devices import Device
from engine.runtimes.store import Runtime
from engine.worker import protocol

MAX_RESTARTS = 3  # in a row, without a finished reply between them
RENEW_AFTER_GENERATORS = 12  # on DirectML each generator leaks its captured graph until the process ends
RENEW_AT_THE_LATEST = 24  # for someone who never leaves the worker idle
_WEBGPU_LEAK = 3  # on WebGPU each leaks its whole KV cache, and so counts as this many
RENEW_DELAY_S = 3.0
RESTART_DELAY_S = 0.5
_METER_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Placement:
    model: str
    device: Device
    runtime: Runtime
    request: protocol.Load
    minidump: Path | None = None  # where to write one if the worker crashes with capture on


class Supervisor:
    def __init__(
        self, listener: Listener, on_idle_crash: Callable[[WorkerError], None], reload: Callable[[], None]
    ) -> None:
        """`reload` is called when the same model should be loaded again in the background."""
        self._listener, self._on_idle_crash, self._reload = listener, on_idle_crash, reload
        self.worker: WorkerClient | None = None  # the latest, even when dead: it holds the log and the stage
        self.in_use: DeviceInUse | None = None  # what that worker was seen to use
        self._placement: Placement | None = None
        self._in_request = False
        self._adapter_file: str | None = None
        self._restarts = 0
        self._timer: asyncio.TimerHandle | None = None

    def holds(self, placement: Placement) -> bool:
        return placement == self._placement and not self._has_leaked(RENEW_AT_THE_LATEST)

    async def load(self, placement: Placement, devices: list[Device]) -> None:
        await self.eject()
        self.worker = worker = WorkerClient(
            self._listener, placement.runtime, capture=placement.request.capture, minidump=placement.minidump
        )
        self.in_use = self._adapter_file = None
        try:
            loaded = await worker.load(placement.request)
            self.in_use = await in_thread(lambda _: evidence.confirm(placement.device, loaded, devices, worker.pid))
        except BaseException:
            worker.kill()
            raise
        self._placement = placement
        worker.note("app", "info", f"Loaded with {loaded.runtime}. {self.in_use.evidence}")
        worker.exited.add_done_callback(lambda _: self._on_exit(worker))
        self._listener(ModelLoaded(placement.model, self.in_use, loaded.runtime, worker.pid))
        await self._meter()

    async def activate(self, request: protocol.Activate) -> None:
        assert self.worker and self._placement
        if request.file == self._adapter_file:
            return
        with self._busy():
            if self._placement.request.provider == "dml":  # elsewhere, those that confirm are too small to count
                self.worker.generators += 2 * request.confirm
            try:
                await self.worker.request(request, protocol.Activated)
            except asyncio.CancelledError:
                self.worker.kill()
                raise
        self._adapter_file = request.file

    async def generate(self, request: protocol.Generate, on_reply: OnReply) -> protocol.Finished:
        assert self.worker
        metering = asyncio.create_task(self._keep_metering())
        try:
            with self._busy():
                finished = await self.worker.generate(request, on_reply)
        finally:
            metering.cancel()
        self._restarts = 0
        await self._meter()
        return finished

    async def eject(self) -> None:
        """Return once the memory is free."""
        self._unload()
        if self.worker:
            await self.worker.wait_for_exit()

    def cancel_reload(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _meter(self) -> None:
        """On DirectML the worker reports its video memory. On WebGPU only the system knows it."""
        placement, worker = self._placement, self.worker
        if placement and worker and placement.device.provider == "webgpu":
            memory = await in_thread(lambda _: usage.webgpu_memory(placement.device, worker.pid))
            if memory and placement is self._placement:
                self._listener(GpuMemory(*memory))

    async def _keep_metering(self) -> None:
        while True:
            await asyncio.sleep(_METER_INTERVAL_S)
            await self._meter()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        assert self.worker
        self.cancel_reload()
        self._in_request = True
        try:
            yield
        except WorkerError as error:
            self._unload()  # after any failure, the runtime's state is unknown
            if error.status != "error" or error.device_lost:
                self._restart_later(error)
            raise
        finally:
            self._in_request = False
            if not self.worker.alive and self._placement:
                self._unload()
            elif self._has_leaked(RENEW_AFTER_GENERATORS):
                self._later(RENEW_DELAY_S, self._renew)

    def _has_leaked(self, generators: int) -> bool:
        if self._placement is None or self.worker is None:
            return False
        weight = {"dml": 1, "webgpu": _WEBGPU_LEAK}.get(self._placement.request.provider, 0)
        return weight * self.worker.generators >= generators

    def _renew(self) -> None:
        self._unload()
        self._reload()

    def _unload(self) -> None:
        self.cancel_reload()
        if self.worker:
            self.worker.kill()
        if self._placement:
            self._placement = None
            self._listener(ModelUnloaded())

    def _on_exit(self, worker: WorkerClient) -> None:
        if worker is self.worker and self._placement and not self._in_request:
            worker.stage = "idle"
            error = worker.crash_error()
            self._unload()
            self._restart_later(error)
            self._on_idle_crash(error)

    def _restart_later(self, error: WorkerError) -> None:
        self._restarts += 1
        error.restarts_exhausted = self._restarts > MAX_RESTARTS
        if not error.restarts_exhausted:
            self._later(RESTART_DELAY_S, self._reload)

    def _later(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, callback)
