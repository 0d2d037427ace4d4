"""Run ONNX graphs in worker processes, so that a graph that crashes the runtime does not end the app."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from engine.base.background import in_thread
from engine.base.errors import UserError
from engine.case import Optimization, Outcome
from engine.inference.outcome_builder import worker_outcome
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.lab.graphs.graph import Graph, Tensors
from engine.lab.graphs.rewrites import widened
from engine.lab.job import Job
from engine.providers import evidence
from engine.providers.devices import Device
from engine.providers.provider import Sighting
from engine.providers.table import provider_of
from engine.worker import protocol


@dataclass(frozen=True)
class GraphRun:
    """How one run of a graph ended, and its outputs by name. A failed run has no outputs."""

    outcome: Outcome
    tensors: Tensors

    @property
    def ok(self) -> bool:
        return self.outcome.status == "ok"


class GraphRunner:
    """Runs graphs in one worker for each device, which is reused until it dies or loses its device."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.cpu = job.devices.cpu
        self._workers: dict[str, WorkerClient] = {}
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
        return await self.run(await in_thread(lambda _: widened(graph)), wide, self.cpu, "none")

    async def run(self, graph: Graph, feeds: Tensors, device: Device, optimization: Optimization) -> GraphRun:
        """Run a graph on a device. A failure of the worker or of the runtime is returned in the outcome, not raised."""
        model, given, results = (Path(self._scratch.name, name) for name in ("graph.onnx", "in.npz", "out.npz"))
        names = [value.name for value in graph.inputs]

        def write(_: object) -> None:
            model.write_bytes(graph.model.SerializeToString())
            np.savez(given, *(feeds[name] for name in names))

        def read(outputs: list[str]) -> Tensors:
            with np.load(results) as stored:
                return {name: stored[f"arr_{index}"] for index, name in enumerate(outputs)}

        await self._job.admit(device)
        await in_thread(write)
        worker = self._workers.get(device.id)
        if worker is None or not worker.alive:
            worker = self._workers[device.id] = WorkerClient(lambda _: None)
        binding, level = provider_of(device).binding(device), protocol.OPTIMIZATIONS[optimization]
        request = protocol.RunGraph(str(model), str(graph.folder), binding, level, names, str(given), str(results))
        try:
            ran = await worker.request(request, protocol.GraphRan)
            self._confirm(device, ran.luid, worker.pid)
            result = GraphRun(worker_outcome(worker), await in_thread(lambda _: read(ran.outputs)))
        except WorkerError as error:
            result = GraphRun(worker_outcome(worker, error), {})
            if error.device_lost:
                worker.kill()
        self._job.count(device, result.outcome)
        return result

    def _confirm(self, device: Device, luid: int | None, pid: int) -> None:
        """Raise a UserError if DirectML was given another GPU than `device`, as its results would mislead."""
        if (provider := provider_of(device)).uses_direct3d:
            try:
                evidence.confirm(device, Sighting(provider.genai_device_type, luid, pid), self._job.devices.devices)
            except evidence.WrongDeviceError as error:
                raise UserError(str(error)) from error
