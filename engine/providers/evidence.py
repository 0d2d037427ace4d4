"""Turn what the worker saw into a statement of the device in use."""

from engine.base.units import format_bytes
from engine.case import DeviceInUse
from engine.providers import gpu_memory
from engine.providers.devices import PROVIDER_NAMES, Device, format_luid
from engine.worker.protocol import Loaded


class WrongDeviceError(Exception):
    """The runtime used another device than the chosen one. `seen` is the one it used."""

    def __init__(self, chosen: Device, seen: DeviceInUse) -> None:
        super().__init__(
            f"The runtime put the model on {seen.name} instead of {chosen.name}, so it was unloaded. "
            "Choose the device that you want it to run on, or send a report."
        )
        self.seen = seen


def unconfirmed(device: Device, why: str = "The model did not get as far as loading.") -> DeviceInUse:
    return DeviceInUse(device.id, device.name, device.provider, f"No evidence. {why}")


def confirm(chosen: Device, loaded: Loaded, devices: list[Device], pid: int = 0) -> DeviceInUse:
    """`pid` is the worker's."""
    seen = _identify(chosen, loaded, devices, pid)
    if seen.id != chosen.id:
        raise WrongDeviceError(chosen, seen)
    return seen


def _identify(chosen: Device, loaded: Loaded, devices: list[Device], pid: int) -> DeviceInUse:
    reported = f"The runtime reports its device type as {loaded.device_type}."
    if loaded.device_type == PROVIDER_NAMES["cpu"]:
        cpu = next(device for device in devices if device.provider == "cpu")
        return DeviceInUse(cpu.id, cpu.name, cpu.provider, reported, verified=True)
    if loaded.device_type != PROVIDER_NAMES[chosen.provider]:
        return DeviceInUse("unknown", loaded.device_type, loaded.device_type.lower(), reported)
    if chosen.provider == "webgpu":
        return _identify_webgpu(chosen, [device for device in devices if device.provider == "webgpu"], pid)
    if loaded.luid is None:
        return unconfirmed(chosen, "The runtime reports DirectML, but its Direct3D device could not be seen.")
    luid = format_luid(loaded.luid)
    evidence = f"DirectML was given the Direct3D 12 device with LUID {luid}."
    gpu = next((device for device in devices if device.luid == luid), None)
    return DeviceInUse(
        gpu.id if gpu else "unknown", gpu.name if gpu else "an unlisted GPU", "dml", evidence, True, luid
    )


def _identify_webgpu(chosen: Device, gpus: list[Device], pid: int) -> DeviceInUse:
    """The provider does not name its GPU, so the system is asked where the worker's memory is."""
    if gpus == [chosen] and chosen.pci_address is None:
        evidence = "The runtime reports WebGPU, and the system offers it no other device."
        return DeviceInUse(chosen.id, chosen.name, "webgpu", evidence, verified=True)
    held = {gpu: gpu_memory.held_bytes(gpu, pid) for gpu in (chosen, *gpus)}
    gpu = max(held, key=held.__getitem__)
    if not held[gpu]:
        return unconfirmed(chosen, "The runtime reports WebGPU, but no driver says where the worker's memory is.")
    evidence = f"The driver shows {format_bytes(held[gpu])} of the worker's on the GPU at PCI {gpu.pci_address}."
    return DeviceInUse(gpu.id, gpu.name, "webgpu", evidence, verified=True)
