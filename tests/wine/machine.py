"""Play a Windows machine's part, through the fakes in tests/wine/rig."""

import ctypes
import os
import sys
from ctypes import c_void_p
from dataclasses import dataclass
from pathlib import Path

import pytest

long_test = pytest.mark.skipif(not os.environ.get("DMLCHAT_TEST_SLOW"), reason="set DMLCHAT_TEST_SLOW=1")
EXTRAS = Path(sys.base_prefix).parent / "extras"  # filled by rig/setup.sh


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: int
    device: int
    luid: int
    megabytes: int
    integrated: int = -1
    software: int = 0
    driver: int = 0x0020_0000_000F_19B0

    def __str__(self):
        numbers = f"{self.vendor:x} {self.device:x} {self.luid:x} {self.driver:x} {self.megabytes}"
        return f"{numbers} {self.software} {self.integrated} {self.name}\n"


# The integrated GPU comes first and has more memory, so only DXCore's word tells them apart. The discrete one's
# LUID has halves that are negative as the signed numbers that the runtime parses.
INTEGRATED = Gpu("Test Integrated", 0x1002, 0x15BF, 0x0000_0000_0001_A001, 8192, integrated=1)
DISCRETE = Gpu("Test Discrete", 0x10DE, 0x2882, 0x8000_0001_9000_B002, 6144, integrated=0)
WARP = Gpu("Microsoft Basic Render Driver", 0x1414, 0x8C, 0xC003, 0, software=1)
REMOTE = Gpu("Microsoft Remote Display Adapter", 0x1414, 0x8D, 0xD004, 0)
LAPTOP = [INTEGRATED, DISCRETE, WARP, REMOTE]


class Machine:
    def __init__(self, folder, monkeypatch, gpus):
        self._files = {name: folder / name for name in ("RIG_GPUS", "RIG_REMOVALS", "RIG_QUERIES")}
        for name, path in self._files.items():
            path.touch()
            monkeypatch.setenv(name, str(path))
        self.install(gpus)

    def install(self, gpus):
        self._files["RIG_GPUS"].write_text("".join(map(str, gpus)))

    def remove_device(self):
        with self._files["RIG_REMOVALS"].open("a") as file:
            file.write("x")

    def queried_gpus(self):
        return self._files["RIG_QUERIES"].read_text().splitlines()


def cause_access_violation(pid):
    """Have a thread in our own worker call strlen(NULL), which faults inside ucrtbase.dll."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.OpenProcess.restype = kernel32.CreateRemoteThread.restype = c_void_p
    process = c_void_p(kernel32.OpenProcess(0x1FFFFF, False, pid))
    strlen = ctypes.cast(ctypes.CDLL("ucrtbase").strlen, c_void_p)
    thread = kernel32.CreateRemoteThread(process, None, 0, strlen, None, 0, None)
    assert thread
    for handle in c_void_p(thread), process:
        kernel32.CloseHandle(handle)
