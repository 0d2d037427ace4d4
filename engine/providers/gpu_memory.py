"""How much video memory a process holds on Linux. NVML knows it for NVIDIA's driver, and the kernel for others."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

from engine.providers.devices import Device

_NVIDIA = 0x10DE
_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}


def pci_ids(gpu: Device) -> list[int] | None:
    """Return the vendor id and the device id of a GPU that Vulkan found on the PCI bus."""
    return [int(part, 16) for part in gpu.key.split(":")[1:3]] if gpu.pci_address else None


def held_bytes(gpu: Device, pid: int, proc: Path = Path("/proc")) -> int:
    """Return how much memory a process holds on a GPU, or 0 if no driver says."""
    return _by_kernel(gpu, proc / str(pid) / "fdinfo") or _by_nvml(gpu, pid)[0]


def budget_bytes(gpu: Device, pid: int | None) -> int:
    """Return the memory that is free or held by `pid`. If the driver does not say, return all of the GPU's memory."""
    held, free = _by_nvml(gpu, pid)
    return held + free or gpu.memory_bytes


def _by_kernel(gpu: Device, descriptors: Path) -> int:
    """Add up the kernel's "DRM client usage stats". Several file descriptors may belong to one client."""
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
    """Return how many bytes the process holds on an NVIDIA GPU, and how many are free there."""
    if (ids := pci_ids(gpu)) and ids[0] == _NVIDIA and (nvml := _nvml()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByPciBusId(gpu.pci_address)
            processes = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
            held = sum(process.usedGpuMemory or 0 for process in processes if process.pid == pid)
            return held, nvml.nvmlDeviceGetMemoryInfo(handle).free
    return 0, 0


@functools.cache
def _nvml() -> Any:
    import pynvml  # installed only on Linux, and needed only with an NVIDIA GPU

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None  # the open-source driver has no NVML
    return pynvml
