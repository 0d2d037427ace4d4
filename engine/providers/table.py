"""The providers that exist. A new provider is a new module, and a line here."""

from engine.case import DeviceInUse
from engine.providers.cpu import Cpu
from engine.providers.devices import Device
from engine.providers.directml import DirectML
from engine.providers.provider import Provider
from engine.providers.webgpu import WebGpu

PROVIDERS: tuple[Provider, ...] = (  # their devices are listed in this order
    DirectML(),
    WebGpu(),
    Cpu(),
)


def provider_named(name: str) -> Provider:
    """Return a provider by its name. A report or a saved chat can name one that this release lacks."""
    if known := next((provider for provider in PROVIDERS if provider.name == name), None):
        return known
    unknown = Provider()
    unknown.name = unknown.title = name
    return unknown


def provider_of(device: Device | DeviceInUse) -> Provider:
    return provider_named(device.provider)
