"""Turn what the worker saw into a statement of the device in use."""

from engine.case import DeviceInUse
from engine.hardware.devices import PROVIDER_NAMES, Device, format_luid
from engine.protocol import Loaded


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


def confirm(chosen: Device, loaded: Loaded, devices: list[Device]) -> DeviceInUse:
    seen = _identify(chosen, loaded, devices)
    if seen.id != chosen.id:
        raise WrongDeviceError(chosen, seen)
    return seen


def _identify(chosen: Device, loaded: Loaded, devices: list[Device]) -> DeviceInUse:
    reported = f"The runtime reports its device type as {loaded.device_type}."
    if loaded.device_type == PROVIDER_NAMES["cpu"]:
        cpu = next(device for device in devices if device.provider == "cpu")
        return DeviceInUse(cpu.id, cpu.name, cpu.provider, reported, verified=True)
    if loaded.device_type != PROVIDER_NAMES[chosen.provider]:
        return DeviceInUse("unknown", loaded.device_type, loaded.device_type.lower(), reported)
    if loaded.luid is None:
        return unconfirmed(chosen, "The runtime reports DirectML, but its Direct3D device could not be seen.")
    luid = format_luid(loaded.luid)
    evidence = f"DirectML was given the Direct3D 12 device with LUID {luid}."
    gpu = next((device for device in devices if device.luid == luid), None)
    return DeviceInUse(
        gpu.id if gpu else "unknown", gpu.name if gpu else "an unlisted GPU", "dml", evidence, True, luid
    )
