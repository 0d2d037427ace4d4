"""List the DLLs in this process, read a file's version, and detect x64 emulation."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import byref, c_uint32, c_void_p

from engine.windows.com import POINTER_BYTES, system_dll

_MOST_MODULES, _LONGEST_PATH = 2048, 32768


def loaded_paths() -> list[str]:
    """Return the path of the executable and of each DLL that this process has loaded."""
    kernel32 = system_dll("kernel32.dll")
    handles, used = (c_void_p * _MOST_MODULES)(), c_uint32()
    kernel32.K32EnumProcessModules(c_void_p(-1), handles, ctypes.sizeof(handles), byref(used))
    path = ctypes.create_unicode_buffer(_LONGEST_PATH)
    return [
        path.value
        for handle in handles[: used.value // POINTER_BYTES]
        if kernel32.GetModuleFileNameW(c_void_p(handle), path, _LONGEST_PATH)
    ]


def file_version(path: str) -> str | None:
    """Return the four-part version in a DLL's or an executable's resources, or None if it has none."""
    version = system_dll("version.dll")
    size = version.GetFileVersionInfoSizeW(path, None)
    block, fixed, length = ctypes.create_string_buffer(size), c_void_p(), c_uint32()
    if not size or not version.GetFileVersionInfoW(path, 0, size, block):
        return None
    if not version.VerQueryValueW(block, "\\", byref(fixed), byref(length)) or not fixed.value:
        return None
    minor, major, revision, build = (ctypes.c_uint16 * 4).from_address(fixed.value + 8)[:]  # in VS_FIXEDFILEINFO
    return f"{major}.{minor}.{build}.{revision}"


def is_emulated() -> bool:
    """Return whether this x64 process is running on an ARM processor."""
    process, native = ctypes.c_uint16(), ctypes.c_uint16()
    system_dll("kernel32.dll").IsWow64Process2(c_void_p(-1), byref(process), byref(native))
    return native.value == 0xAA64
