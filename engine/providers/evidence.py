"""Check that a worker really runs on the device that was chosen, from what it saw while loading the model."""

from engine.case import DeviceInUse
from engine.providers.devices import Device
from engine.providers.provider import Sighting
from engine.providers.table import PROVIDERS


class WrongDeviceError(Exception):
    """The runtime used another device than the chosen one. `seen` is the one that it used."""

    def __init__(self, chosen: Device, seen: DeviceInUse) -> None:
        super().__init__(
            f"The runtime put the model on {seen.name} instead of {chosen.name}, so it was unloaded. "
            "Choose the device that you want it to run on, or make a bug report."
        )
        self.seen = seen


def confirm(chosen: Device, sighting: Sighting, devices: list[Device]) -> DeviceInUse:
    """Return the device in use with its evidence, or raise WrongDeviceError if it is not the chosen one."""
    reported = sighting.device_type
    seen = DeviceInUse("unknown", reported, reported.lower(), f"The runtime reports its device type as {reported}.")
    for provider in PROVIDERS:
        own = [device for device in devices if device.provider == provider.name]
        if provider.genai_device_type == reported and own:
            seen = provider.identify(chosen, sighting, own)
    if seen.id != chosen.id:
        raise WrongDeviceError(chosen, seen)
    return seen
