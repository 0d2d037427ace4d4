"""Ask a short-lived worker about the runtime and the GPUs. The app must not look itself, as either may crash it."""

from dataclasses import dataclass, field

from engine.inference.worker_client import WorkerClient, WorkerError
from engine.providers.devices import Device
from engine.runtimes.store import Runtime
from engine.worker import protocol


@dataclass
class MachineFacts:
    """What the worker found: the runtime's version or why it failed, the loaded libraries, and feature levels."""

    runtime: str | None = None
    error: str | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)  # the version of each, by its path
    feature_levels: dict[str, str] = field(default_factory=dict)  # each GPU's Direct3D feature level, by device id


async def query_machine(devices: list[Device], runtime: Runtime | None = None) -> MachineFacts:
    """Start a worker on `runtime`, query it, and end it. If it fails, the result's `error` says how."""
    gpus = [device for device in devices if device.usable and not device.is_alternative]
    luids = {gpu.id: luid for gpu in gpus if (luid := gpu.luid_value) is not None}
    has_genai = runtime is None or runtime.has_genai
    worker = WorkerClient(lambda _: None, runtime)
    try:
        machine = await worker.request(protocol.QueryMachine(list(luids.values())), protocol.MachineQueried)
    except WorkerError as error:
        return MachineFacts(error=str(error.exit or error), libraries=worker.libraries)
    finally:
        worker.kill()
    await worker.wait_for_exit()
    levels = dict(zip(luids, machine.feature_levels, strict=True))
    return MachineFacts(machine.runtime, machine.import_error if has_genai else None, worker.libraries, levels)
