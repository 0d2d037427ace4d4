"""List the GPUs that the WebGPU provider can use: those that Vulkan finds on Linux, and Apple's own on macOS."""

import os
import platform
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import msgspec
import psutil

_APPLE = 0x106B
_METAL_SHARE = 2 / 3  # macOS lets the GPU use at least this share of the RAM
_TIMEOUT_S = 10


class ListedGpu(msgspec.Struct, frozen=True):
    name: str
    kind: Literal["discrete", "integrated", "software"]
    vendor_id: int
    device_id: int
    memory_bytes: int
    driver: str | None = None
    pci_address: str | None = None
    has_fp16: bool = True


_ahead: list[Future[list[ListedGpu]]] = []


def list_gpus_ahead() -> None:
    """Start the next `list_gpus` now. Loading a driver takes 0.2 to 0.7 s, during which the window can load too."""
    _ahead.append(ThreadPoolExecutor(1, "GPUs").submit(_list))


def list_gpus() -> list[ListedGpu]:
    """Return the GPUs. Raises OSError if a driver crashes or hangs."""
    return _ahead.pop().result() if _ahead else _list()


def is_hidden() -> bool:
    """Return whether the user asked the app to leave WebGPU alone."""
    return os.environ.get("DMLCHAT_WEBGPU") == "0"


def _list() -> list[ListedGpu]:
    if is_hidden() or platform.system() == "Windows":
        return []
    return _apple() if platform.system() == "Darwin" else _vulkan()


def _apple() -> list[ListedGpu]:
    memory_bytes = int(psutil.virtual_memory().total * _METAL_SHARE)
    return [ListedGpu("Apple GPU", "integrated", _APPLE, 0, memory_bytes)] if platform.machine() == "arm64" else []


def _vulkan() -> list[ListedGpu]:
    """Ask Vulkan, in a child process. The provider takes a software GPU only if it is told to and has no real one."""
    allows_software = os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER") == "1"
    if not allows_software and not any(any(Path("/dev").glob(nodes)) for nodes in ("dri/renderD*", "nvidiactl")):
        return []
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("vulkan.py"))]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_TIMEOUT_S)
        found = msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=list[ListedGpu])
    except (subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise OSError("a Vulkan driver crashed or hung. Update it, or set DMLCHAT_WEBGPU=0") from error
    return [gpu for gpu in found if gpu.kind != "software"] or (found if allows_software else [])
