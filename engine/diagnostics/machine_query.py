"""Ask a short-lived worker what the app must not find out itself, because the runtime or a driver may crash."""

from dataclasses import dataclass, field

from engine.inference.worker_client import Worker, WorkerError
from engine.providers.devices import Device
from engine.runtimes.store import Runtime
from engine.worker import protocol


@dataclass
class Probe:
    runtime: str | None = None
    error: str | None = None
    libraries: dict[str, str | None] = field(default_factory=dict)
    feature_levels: dict[str, str] = field(default_factory=dict)  # by device id


async def probe(devices: list[Device], runtime: Runtime | None = None) -> Probe:
    luids = {device.id: luid for device in devices if device.usable and (luid := device.luid_value) is not None}
    worker = Worker(lambda _: None, runtime)
    try:
        probed = await worker.request(protocol.Probe(list(luids.values())), protocol.Probed)
    except WorkerError as error:
        return Probe(error=str(error.exit or error), libraries=worker.libraries)
    finally:
        worker.kill()
    await worker.wait_for_exit()
    return Probe(
        probed.runtime, probed.import_error, worker.libraries, dict(zip(luids, probed.feature_levels, strict=True))
    )
