"""Keep the right model loaded on the right device, and decide when its worker process is replaced.

A worker keeps one DirectML device for life, and freeing a model there breaks any other. So every change of model or
device starts a new worker. The host makes one call here at a time.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.base.background import off_loop
from engine.base.units import format_bytes
from engine.case import DeviceInUse
from engine.events import GpuMemory, Listener, ModelLoaded, ModelUnloaded
from engine.inference.worker_client import OnResponse, WorkerClient, WorkerError
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime
from engine.worker import protocol

MAX_RESTARTS = 3  # in a row, without a finished reply between them
RESTART_DELAY_S = 0.5
# On a GPU, each of GenAI's generators leaks memory until its process ends, so the worker is replaced now and then.
# These counts are in DirectML's generators: see Provider.generator_leak.
RENEW_AFTER_GENERATORS = 12  # at the next pause of RENEW_DELAY_S
RENEW_AT_THE_LATEST = 24  # before the next reply, for a user who never pauses
RENEW_DELAY_S = 3.0
_METER_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Placement:
    """A model on a device. Two runs with equal placements can share a worker."""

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
        self.worker: WorkerClient | None = None  # the latest, even when it is dead: it holds the log and the stage
        self.in_use: DeviceInUse | None = None  # the device that this worker was seen to use
        self._placement: Placement | None = None
        self._in_request = False
        self._adapter_file: str | None = None
        self._warned_of: WorkerClient | None = None
        self._restarts = 0
        self._reload_timer: asyncio.TimerHandle | None = None

    @property
    def worker_pid(self) -> int | None:
        return self.worker.pid if self.worker and self.worker.alive else None

    async def settle(self) -> None:
        """Wait until the worker has finished the chunk that it was reading when its last reply was stopped."""
        if self.worker and self._placement:
            await self.worker.settle()
            if self._placement and not self.worker.alive:
                self._end_worker()

    def holds(self, placement: Placement) -> bool:
        """Return whether the present worker can serve this placement."""
        return placement == self._placement and not self._has_leaked(RENEW_AT_THE_LATEST)

    async def load(self, placement: Placement, devices: list[Device], backend_reason: str) -> None:
        """Replace the worker with one that holds this placement, and confirm that it is on the chosen device."""
        await self.unload()
        self.worker = worker = WorkerClient(
            self._listener, placement.runtime, capture=placement.request.capture, minidump=placement.minidump
        )
        self.in_use = self._adapter_file = None
        try:
            self.in_use, runtime = await worker.load(placement.request, placement.device, devices)
        except BaseException:
            worker.kill()
            raise
        self._placement = placement
        worker.exited.add_done_callback(lambda _: self._on_exit(worker))
        self._listener(
            ModelLoaded(placement.model, self.in_use, runtime, worker.pid, placement.request.backend, backend_reason)
        )
        await self._meter()

    async def activate(self, request: protocol.Activate) -> None:
        """Switch to a LoRA adapter, unless it is the one in use."""
        assert self.worker
        if request.file == self._adapter_file:
            return
        with self._busy():
            if request.confirm and self._placement and provider_of(self._placement.device).small_generators_leak:
                self.worker.generators += 2
            try:
                await self.worker.request(request, protocol.Activated)
            except asyncio.CancelledError:
                self.worker.kill()
                raise
        self._adapter_file = request.file

    async def generate(self, request: protocol.Generate | protocol.Embed, on_response: OnResponse) -> protocol.Finished:
        assert self.worker
        metering = asyncio.create_task(self._keep_metering())
        try:
            with self._busy():
                finished = await self.worker.generate(request, on_response)
        finally:
            metering.cancel()
        self._restarts = 0
        await self._meter()
        return finished

    def take_memory_warning(self) -> list[str]:
        """Return a notice, once for each worker, if it holds more than the budget that Windows gives that process."""
        memory = self.worker.video_memory if self.worker and self.worker is not self._warned_of else None
        is_discrete = self._placement is not None and self._placement.device.kind == "discrete"
        if not (memory and is_discrete and memory.used_bytes > memory.budget_bytes):
            return []
        self._warned_of = self.worker
        used, budget = format_bytes(memory.used_bytes), format_bytes(memory.budget_bytes)
        return [
            f"The model holds {used}, but Windows gives it {budget} of video memory, so replies may be slow. Close "
            "other programs, or use a shorter context or a smaller model."
        ]

    async def unload(self) -> None:
        """End the worker, and return once its memory is free."""
        self._end_worker()
        if self.worker:
            await self.worker.wait_for_exit()

    def cancel_reload(self) -> None:
        if self._reload_timer:
            self._reload_timer.cancel()

    async def _meter(self) -> None:
        """Report the video memory where only the system knows it. On DirectML, the worker reports it itself."""
        placement, worker = self._placement, self.worker
        if placement and worker and placement.device.is_gpu:
            memory = await off_loop(provider_of(placement.device).memory_in_use, placement.device, worker.pid)
            if memory and placement is self._placement:
                self._listener(GpuMemory(*memory))

    async def _keep_metering(self) -> None:
        while True:
            await asyncio.sleep(_METER_INTERVAL_S)
            await self._meter()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Surround a request, and afterwards replace a worker that has failed or has leaked too much."""
        assert self.worker
        self.cancel_reload()
        self._in_request = True
        try:
            yield
        except WorkerError as error:
            self._end_worker()  # after any failure, the runtime's state is unknown
            if error.status != "error" or error.device_lost:
                self._restart_later(error)
            raise
        finally:
            self._in_request = False
            if not self.worker.alive and self._placement:
                self._end_worker()
            elif self._has_leaked(RENEW_AFTER_GENERATORS):
                self._later(RENEW_DELAY_S, self._renew)

    def _has_leaked(self, generators: int) -> bool:
        if self._placement is None or self.worker is None or self._placement.request.backend != "genai":
            return False
        return provider_of(self._placement.device).generator_leak * self.worker.generators >= generators

    def _renew(self) -> None:
        self._end_worker()
        self._reload()

    def _end_worker(self) -> None:
        self.cancel_reload()
        if self.worker:
            self.worker.kill()
        if self._placement:
            self._placement = None
            self._listener(ModelUnloaded())

    def _on_exit(self, worker: WorkerClient) -> None:
        if worker is not self.worker or not self._placement or self._in_request:
            return
        if worker.killed:
            self._end_worker()
            return
        worker.stage = "idle"
        error = worker.crash_error()
        self._end_worker()
        self._restart_later(error)
        self._on_idle_crash(error)

    def _restart_later(self, error: WorkerError) -> None:
        self._restarts += 1
        if self._restarts <= MAX_RESTARTS:
            self._later(RESTART_DELAY_S, self._reload)
        else:
            error.notices.append(
                f"The model was restarted {MAX_RESTARTS} times in a row, so it now stays off until the next message."
            )

    def _later(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._reload_timer = asyncio.get_running_loop().call_later(delay_s, callback)
