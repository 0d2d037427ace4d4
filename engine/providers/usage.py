"""What a process takes from the machine, and what a device has to give."""

import re
import sys
from pathlib import Path

import psutil

from engine.providers import gpu_memory
from engine.providers.devices import Device

_MOST_THREADS = 16


def memory_bytes(pid: int) -> int | None:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return None


def peak_memory_bytes(pid: int) -> int | None:
    """Where the system keeps no peak, as on macOS, the present figure."""
    try:
        if sys.platform == "linux":
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            return int(peak[1]) * 1024 if peak else None
        memory = psutil.Process(pid).memory_info()
    except (psutil.Error, OSError):
        return None
    return getattr(memory, "peak_wset", memory.rss)


def webgpu_memory(gpu: Device, pid: int) -> tuple[int, int] | None:
    """What a worker holds there, and its budget. A software GPU's memory is the worker's own."""
    used = memory_bytes(pid) if gpu.kind == "software" else gpu_memory.held_bytes(gpu, pid)
    return (used, budget_bytes(gpu, pid) or 0) if used else None


def budget_bytes(device: Device, own_pid: int | None = None) -> int | None:
    """What a worker could use on `device` right now. Ask only about the chosen GPU, and only when the user acts."""
    if device.provider == "webgpu" and device.kind == "discrete":
        return gpu_memory.budget_bytes(device, own_pid)
    if device.luid_value is None:
        return psutil.virtual_memory().available + ((own_pid and memory_bytes(own_pid)) or 0)
    budget = None
    if sys.platform == "win32":
        from engine.windows import dxgi

        budget = dxgi.budget(device.luid_value, with_shared=device.kind == "integrated")
    return budget


def cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system


def inference_threads() -> int:
    """One for each physical core that we may use. The runtime's default, half the logical ones, wastes cores."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else _MOST_THREADS
    return min(psutil.cpu_count(logical=False) or 1, allowed, _MOST_THREADS)
