"""List the devices, and find the one that a choice such as "auto" or "gpu:1" means."""

import functools
import platform
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from engine.errors import UsageError, UserError

Kind = Literal["discrete", "integrated", "software", "cpu"]
PROVIDER_NAMES = {"dml": "DirectML", "cpu": "CPU"}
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

    @property
    def usable(self) -> bool:
        return self.kind != "software"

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

    def resolve(self, choice: str) -> Device:
        """`choice` is "auto", an id or a key."""
        if choice == "auto":
            order = ("discrete", "integrated", "cpu")
            return min((d for d in self.devices if d.usable), key=lambda d: order.index(d.kind))
        device = next((d for d in self.devices if choice in (d.id, d.key)), None)
        offered = ", ".join(f"{d.id} ({d.name})" for d in self.devices if d.usable)
        if device is None and not re.fullmatch(r"gpu:\d+|pci:.+", choice):
            raise UsageError(f"'{choice}' is not a device. Choose auto, {offered}.")
        if device is None:
            raise UserError(f"The GPU {choice} is not present. Choose auto, {offered}.")
        if not device.usable:
            raise UserError(f"{device.name} is a software adapter, which DirectML skips. Choose auto, {offered}.")
        return device

    def _list(self) -> list[Device]:
        cpu = Device("cpu", cpu_name(), "cpu", "cpu", "cpu", psutil.virtual_memory().total)
        return [*self._list_gpus(), cpu]

    def _list_gpus(self) -> list[Device]:
        gpus: list[Device] = []
        if sys.platform == "win32":
            from engine.windows import dxgi

            if self._factory:
                self._factory.close()
            try:
                self._factory, self.problem = dxgi.Factory(), None
            except OSError as error:
                self._factory, self.problem = None, f"No GPU could be listed: {error}."
                return gpus
            twins: Counter[str] = Counter()
            for index, adapter in enumerate(self._factory.adapters()):
                model = f"pci:{adapter.vendor_id:04x}:{adapter.device_id:04x}:{adapter.subsystem_id:08x}"
                gpus.append(
                    Device(
                        id=f"gpu:{index}",
                        name=adapter.name,
                        provider="dml",
                        kind=classify(adapter.software, adapter.integrated, adapter.dedicated_bytes),
                        key=f"{model}:{twins[model]}",
                        memory_bytes=adapter.dedicated_bytes,
                        shared_memory_bytes=adapter.shared_bytes,
                        driver=adapter.driver,
                        luid=format_luid(adapter.luid),
                    )
                )
                twins[model] += 1
        return gpus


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
