"""Run ONNX graphs in worker processes, so that a graph that crashes the runtime does not end the app."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import DeviceInUse, Optimization, Outcome
from engine.graphs.graph import Graph, Tensors
from engine.graphs.rewrites import widened
from engine.inference.outcome_builder import worker_outcome
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.providers import evidence
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.provider import Sighting, unconfirmed
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime, own_runtime
from engine.worker import protocol

_UNSEEN = "The session was opened for this device, with no fallback to another."


@dataclass(frozen=True)
class GraphRun:
    """How one run of a graph ended, and its outputs by name. A failed run has no outputs."""

    outcome: Outcome
    tensors: Tensors

    @property
    def ok(self) -> bool:
        return self.outcome.status == "ok"


class Gate(Protocol):
    """Is asked before each run and told of it afterwards, so that it can limit how often a GPU is reset."""

    async def admit(self, device: Device) -> None: ...

    def count(self, device: Device, outcome: Outcome) -> None: ...


class GraphRunner:
    """Runs graphs in one worker for each device, which is reused until it dies or loses its device.

    `runtime`, `capture` and `minidump` apply to all runs but the reference, which is on the app's own runtime.
    """

    def __init__(
        self,
        devices: DeviceList,
        gate: Gate | None = None,
        *,
        runtime: Runtime | None = None,
        capture: bool = False,
        minidump: Path | None = None,
    ) -> None:
        self._devices, self._gate, self._runtime = devices, gate, runtime or own_runtime()
        self._capture, self._minidump = capture, minidump
        self.cpu = devices.cpu
        self._workers: dict[tuple[str, Path | None, bool], WorkerClient] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.kill()
        for worker in self._workers.values():
            await worker.wait_for_exit()
        self._scratch.cleanup()

    async def reference(self, graph: Graph, feeds: Tensors) -> GraphRun:
        """Run a graph to learn its correct result: on the CPU, unoptimised, and in fp32, where nothing overflows."""
        wide = {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in feeds.items()}
        return await self._run(await off_loop(widened, graph), wide, self.cpu, "none", own_runtime(), False)

    async def run(self, graph: Graph, feeds: Tensors, device: Device, optimization: Optimization) -> GraphRun:
        """Run a graph on a device. A failure of the worker or of the runtime is returned in the outcome, not raised."""
        return await self._run(graph, feeds, device, optimization, self._runtime, self._capture)

    async def _run(
        self, graph: Graph, feeds: Tensors, device: Device, optimization: Optimization, runtime: Runtime, capture: bool
    ) -> GraphRun:
        model, given, results = (Path(self._scratch.name, name) for name in ("graph.onnx", "in.npz", "out.npz"))
        names = [value.name for value in graph.inputs]

        def write() -> None:
            model.write_bytes(graph.model.SerializeToString())
            np.savez(given, *(feeds[name] for name in names))

        def read(outputs: list[str]) -> Tensors:
            with np.load(results) as stored:
                return {name: stored[f"arr_{index}"] for index, name in enumerate(outputs)}

        provider = provider_of(device)
        if runtime.is_limited and provider.is_plugin:
            raise UserError(f"The runtime {runtime.name} has no {provider.title}. Choose another device or runtime.")
        if self._gate:
            await self._gate.admit(device)
        await off_loop(write)
        worker = self._workers.get(key := (device.id, runtime.site, capture))
        if worker is None or not worker.alive:
            worker = WorkerClient(lambda _: None, runtime, capture=capture, minidump=self._minidump)
            self._workers[key] = worker
        binding, level = provider.binding(device), protocol.OPTIMIZATIONS[optimization]
        request = protocol.RunGraph(
            str(model), str(graph.folder), binding, level, names, str(given), str(results), capture
        )
        used, tensors, failure = unconfirmed(device, _UNSEEN), Tensors(), None
        try:
            ran = await worker.request(request, protocol.GraphRan)
            used = self._confirm(device, ran.luid, worker.pid)
            tensors = await off_loop(read, ran.outputs)
        except WorkerError as error:
            failure = error
            if error.device_lost:
                worker.kill()
        outcome = replace(worker_outcome(worker, failure), device=used, runtime=runtime.bare_name)
        if self._gate:
            self._gate.count(device, outcome)
        return GraphRun(outcome, tensors)

    def _confirm(self, device: Device, luid: int | None, pid: int) -> DeviceInUse:
        """Raise a UserError if DirectML was given another GPU than `device`, as its results would mislead."""
        if not (provider := provider_of(device)).uses_direct3d:
            return DeviceInUse(device.id, device.name, device.provider, _UNSEEN, verified=not device.is_gpu)
        try:
            return evidence.confirm(device, Sighting(provider.genai_device_type, luid, pid), self._devices.devices)
        except evidence.WrongDeviceError as error:
            raise UserError(str(error)) from error
