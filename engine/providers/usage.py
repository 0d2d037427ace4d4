"""How much RAM and processor time a process uses, and how much of each this computer has available."""

import re
import sys
from pathlib import Path

import psutil

_MOST_THREADS = 16
# The video memory that each of our workers last said that it holds, by its process id and its GPU's LUID.
reported_video_bytes: dict[tuple[int, int | None], int] = {}


def memory_bytes(pid: int) -> int | None:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return None


def peak_memory_bytes(pid: int) -> int | None:
    """Return the most RAM that a process has used, or its present use where the system keeps no peak, as on macOS."""
    try:
        if sys.platform == "linux":
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            return int(peak[1]) * 1024 if peak else None
        memory = psutil.Process(pid).memory_info()
    except (psutil.Error, OSError):
        return None
    return getattr(memory, "peak_wset", memory.rss)


def available_ram_bytes(worker_pid: int | None) -> int:
    """Return the RAM that is free now, plus what our worker would give back if it were replaced."""
    return psutil.virtual_memory().available + ((worker_pid and memory_bytes(worker_pid)) or 0)


def cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system


def inference_threads() -> int:
    """Return one thread for each physical core that we may use. The runtime's default leaves cores unused."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else _MOST_THREADS
    return min(psutil.cpu_count(logical=False) or 1, allowed, _MOST_THREADS)
