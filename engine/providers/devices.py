"""List the devices, and find the one that a choice such as "auto" or "gpu:1" means."""

import functools
import platform
import re
import sys
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from engine.base.errors import UsageError, UserError
from engine.case import DeviceInUse
from engine.providers import webgpu

Kind = Literal["discrete", "integrated", "software", "cpu"]
PROVIDER_NAMES = {"dml": "DirectML", "webgpu": "WebGPU", "cpu": "CPU"}
_DISCRETE_FROM_BYTES = 2**30  # used only where Windows does not say; integrated GPUs reserve 128 to 512 MB


class Device(msgspec.Struct, frozen=True):
    id: str
    name: str
    provider: str
    kind: Kind
    key: str  # the same after a reboot, unlike the LUID, and after another GPU is added, unlike the id
    memory_bytes: int
    shared_memory_bytes: int = 0
    driver: str | None = None
    luid: str | None = None
    pci_address: str | None = None
    has_fp16: bool = True

    @property
    def usable(self) -> bool:
        return self.kind != "software" or self.provider == "webgpu"  # which lists one only when told to use it

    @property
    def layout(self) -> str:
        """The provider whose conversion of a model it runs."""
        return self.provider if self.has_fp16 else "cpu"

    @property
    def pci_ids(self) -> list[int] | None:
        """The vendor's and the device's, of a GPU that Vulkan found on the bus."""
        return [int(part, 16) for part in self.key.split(":")[1:3]] if self.pci_address else None

    @property
    def luid_value(self) -> int | None:
        return int(self.luid.replace("_0x", ""), 16) if self.luid else None


def format_luid(luid: int) -> str:
    """Spell it as Task Manager's performance counters do, high half first."""
    return f"0x{luid >> 32:08X}_0x{luid & 0xFFFFFFFF:08X}"


class DeviceList:
    """Asks the system again only when it says that something changed, so a sleeping GPU stays asleep."""

    expects_gpu = sys.platform == "win32"

    def __init__(self) -> None:
        self._factory: Any = None
        self.problem: str | None = None  # why no GPU could be listed
        self.devices = self._list()

    def refresh(self, *, force: bool = False) -> bool:
        """Return whether the list changed."""
        if not force and (self._factory is None or self._factory.is_current()):
            return False
        before, self.devices = self.devices, self._list()
        return self.devices != before

    def usable(self, *, webgpu: bool = True) -> list[Device]:
        """Only the app's own runtime has `webgpu`."""
        return [device for device in self.devices if device.usable and (webgpu or device.provider != "webgpu")]

    def resolve(self, choice: str, *, webgpu: bool = True) -> Device:
        """`choice` is "auto", an id or a key. For a runtime without `webgpu`, "auto" skips such GPUs."""
        if choice == "auto":
            order = ("discrete", "integrated", "cpu", "software")
            return min(self.usable(webgpu=webgpu), key=lambda d: order.index(d.kind))
        device = next((d for d in self.devices if choice in (d.id, d.key)), None)
        offered = ", ".join(f"{d.id} ({d.name})" for d in self.usable())
        if device is None and not re.fullmatch(r"gpu:\d+|pci:.+", choice):
            raise UsageError(f"'{choice}' is not a device. Choose auto, {offered}.")
        if device is None:
            raise UserError(f"The GPU {choice} is not present. Choose auto, {offered}.")
        if not device.usable:
            raise UserError(f"{device.name} is a software adapter, which DirectML skips. Choose auto, {offered}.")
        return device

    def layout_of(self, used: DeviceInUse | None) -> str:
        """The conversion that a run had. A GPU that was lost may no longer be listed."""
        if used is None:
            return "cpu"
        return next((device.layout for device in self.devices if device.id == used.id), used.provider)

    def _list(self) -> list[Device]:
        cpu = Device("cpu", cpu_name(), "cpu", "cpu", "cpu", psutil.virtual_memory().total)
        try:
            gpus, self.problem = self._list_directml() if sys.platform == "win32" else _list_webgpu(), None
        except OSError as error:
            gpus, self.problem = [], f"No GPU could be listed: {error}."
        return [*gpus, cpu]

    def _list_directml(self) -> list[Device]:
        gpus: list[Device] = []
        if sys.platform == "win32":
            from engine.windows import dxgi

            if self._factory:
                self._factory.close()
            self._factory = None  # in case there is no new one
            self._factory = dxgi.Factory()
            for index, adapter in enumerate(self._factory.adapters()):
                model = f"pci:{adapter.vendor_id:04x}:{adapter.device_id:04x}:{adapter.subsystem_id:08x}"
                gpus.append(
                    Device(
                        id=f"gpu:{index}",
                        name=adapter.name,
                        provider="dml",
                        kind=classify(adapter.software, adapter.integrated, adapter.dedicated_bytes),
                        key=_key(model, gpus),
                        memory_bytes=adapter.dedicated_bytes,
                        shared_memory_bytes=adapter.shared_bytes,
                        driver=adapter.driver,
                        luid=format_luid(adapter.luid),
                    )
                )
        return gpus


def _list_webgpu() -> list[Device]:
    gpus: list[Device] = []
    for adapter in webgpu.adapters():
        model = f"pci:{adapter.vendor_id:04x}:{adapter.device_id:04x}"
        gpus.append(
            Device(
                id=f"gpu:{len(gpus)}",
                name=adapter.name,
                provider="webgpu",
                kind=adapter.kind,
                key=_key(model, gpus),
                memory_bytes=adapter.memory_bytes,
                driver=adapter.driver,
                pci_address=adapter.pci_address,
                has_fp16=adapter.has_fp16,
            )
        )
    return gpus


def _key(model: str, earlier: list[Device]) -> str:
    """GPUs of one model are told apart by their order."""
    return f"{model}:{sum(gpu.key.startswith(f'{model}:') for gpu in earlier)}"


def classify(software: bool, integrated: bool | None, dedicated_bytes: int) -> Kind:
    if software:
        return "software"
    if integrated is None:
        integrated = dedicated_bytes < _DISCRETE_FROM_BYTES
    return "integrated" if integrated else "discrete"


@functools.cache
def cpu_name() -> str:
    name = ""
    try:
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
        elif match := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    except OSError:
        pass  # macOS has no /proc; the architecture's name will do
    return " ".join(name.split()) or f"{platform.machine()} processor"
