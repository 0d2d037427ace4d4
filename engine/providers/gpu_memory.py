"""What a process holds on each GPU, on Linux: by NVML for NVIDIA's driver, and otherwise by the kernel."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

from engine.providers.devices import Device

_NVIDIA = 0x10DE
_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}


def held_bytes(gpu: Device, pid: int, proc: Path = Path("/proc")) -> int:
    """0 also where nothing says."""
    return _by_kernel(gpu, proc / str(pid) / "fdinfo") or _by_nvml(gpu, pid)[0]


def budget_bytes(gpu: Device, pid: int | None) -> int:
    """What is free, or held by `pid`. Where the driver does not say, all of the GPU's memory."""
    held, free = _by_nvml(gpu, pid)
    return held + free or gpu.memory_bytes


def _by_kernel(gpu: Device, descriptors: Path) -> int:
    """The format is that of the kernel's "DRM client usage stats". Several descriptors may name one client."""
    clients: dict[str, int] = {}
    for path in descriptors.glob("*"):
        with contextlib.suppress(OSError):  # closed meanwhile
            fields = dict(re.findall(r"^drm-([\w-]+):\s*(.*)", path.read_text(), re.MULTILINE))
            if gpu.pci_address and fields.get("pdev") == gpu.pci_address:
                clients[fields.get("client-id", "")] = _sum(fields, "resident-") or _sum(fields, "memory-")
    return sum(clients.values())


def _sum(fields: dict[str, str], prefix: str) -> int:
    sizes = (value.partition(" ") for key, value in fields.items() if key.startswith(prefix))
    return sum(int(number) * _UNITS[unit] for number, _, unit in sizes)


def _by_nvml(gpu: Device, pid: int | None) -> tuple[int, int]:
    """What the process holds, and what is free."""
    if gpu.pci_ids and gpu.pci_ids[0] == _NVIDIA and gpu.pci_address and (nvml := _nvml()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByPciBusId(gpu.pci_address)
            processes = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
            held = sum(process.usedGpuMemory or 0 for process in processes if process.pid == pid)
            return held, nvml.nvmlDeviceGetMemoryInfo(handle).free
    return 0, 0


@functools.cache
def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None  # the open driver has none
    return pynvml
