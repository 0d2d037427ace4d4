"""This computer's devices, and which of them a choice such as "auto" or "gpu:1" means."""

import re
import sys
import threading

from msgspec.structs import replace

from engine.base.errors import UsageError, UserError
from engine.case import DeviceInUse
from engine.providers.devices import CPU, Device
from engine.providers.provider import Listing
from engine.providers.table import PROVIDERS, provider_of

_BEST_FIRST = ("discrete", "integrated", "cpu", "software")


class DeviceList:
    """Lists the devices again only when the system says that they changed, so that a sleeping GPU stays asleep."""

    expects_gpu = sys.platform == "win32"  # so a run that falls to the CPU is worth a notice

    def __init__(self) -> None:
        self._listings: list[Listing] = []
        self._lock = threading.Lock()
        self._without_fp16: set[str] = set()  # by key
        self.problem: str | None = None  # why no GPU could be listed
        self.devices = self._list()

    @property
    def cpu(self) -> Device:
        return self.resolve(CPU)

    def refresh(self, *, force: bool = False) -> bool:
        """List the devices again if they may have changed, and return whether they did. This can wait for a driver."""
        with self._lock:
            if not force and all(listing.is_current() for listing in self._listings):
                return False
            before, self.devices = self.devices, self._list()
            return self.devices != before

    def do_without_fp16(self, device: Device) -> None:
        """Note that a GPU turned out to lack fp16, so that it gets the CPU's conversion of each model from now on."""
        with self._lock:
            self._without_fp16.add(device.key)
            self.devices = self._corrected(self.devices)

    def usable(self, *, plugins: bool = True) -> list[Device]:
        """Return the devices that can run a model. Only a current release of the runtime has `plugins`."""
        return [device for device in self.devices if device.usable and (plugins or not provider_of(device).is_plugin)]

    def resolve(self, choice: str, *, plugins: bool = True) -> Device:
        """Return the device that "auto", an id or a key means. Without `plugins`, "auto" skips GPUs that need one."""
        if choice == "auto":
            return min(self.usable(plugins=plugins), key=lambda device: _BEST_FIRST.index(device.kind))
        device = next((d for d in self.devices if choice in (d.id, d.key)), None)
        offered = ", ".join(f"{d.id} ({d.label})" for d in self.usable())
        if device is None and not re.fullmatch(r"(web)?gpu:\d+|(webgpu:)?pci:.+", choice):
            raise UsageError(f"'{choice}' is not a device. Choose auto, {offered}.")
        if device is None:
            name = choice if "pci:" not in choice else "that you chose"  # a key would mean nothing to the user
            raise UserError(f"The GPU {name} is not present. Choose auto, {offered}.")
        if not device.usable:
            skipper = provider_of(device).title
            raise UserError(f"{device.name} is a software GPU, which {skipper} does not use. Choose auto, {offered}.")
        return device

    def layout_of(self, used: DeviceInUse | None) -> str:
        """Return whose conversion of the model a run used. A GPU that was lost may no longer be listed."""
        if used is None:
            return CPU
        return next((device.layout for device in self.devices if device.id == used.id), used.provider)

    def _list(self) -> list[Device]:
        while self._listings:
            self._listings.pop().close()
        self.problem = None
        devices: list[Device] = []
        for provider in PROVIDERS:
            try:
                self._listings.append(provider.list_devices(devices))
                devices = devices + self._listings[-1].devices
            except OSError as error:
                self.problem = f"No GPU could be listed: {error}."
        return self._corrected(devices)

    def _corrected(self, devices: list[Device]) -> list[Device]:
        return [replace(each, has_fp16=False) if each.key in self._without_fp16 else each for each in devices]
