"""Redirect a function that a loaded DLL imports, by patching its import table in this process's memory only."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from engine.windows.com import POINTER_BYTES, system_dll

_PAGE_EXECUTE_READWRITE = 0x40  # a method table can share its page with code
_kernel32 = system_dll("kernel32.dll")
_kernel32.GetModuleHandleW.restype = c_void_p
_callbacks: list[Any] = []  # native code keeps pointers to these for the life of the process


def import_slot(module: str, function: bytes) -> c_void_p | None:
    """Return the import table's pointer through which `module` calls `function`.

    The result is None if the module is not loaded, or does not import that function by name.
    """
    base = _kernel32.GetModuleHandleW(module)
    if not base:
        return None

    def u32(offset: int) -> int:
        return c_uint32.from_address(base + offset).value

    descriptor = u32(u32(0x3C) + 0x90)  # the PE32+ import directory: 20 bytes for each DLL
    while u32(descriptor + 12):
        names, slots = u32(descriptor), u32(descriptor + 16)
        while name := c_uint64.from_address(base + names).value:
            by_ordinal = name >> 63
            if not by_ordinal and ctypes.string_at(base + name + 2) == function:
                return c_void_p.from_address(base + slots)
            names, slots = names + POINTER_BYTES, slots + POINTER_BYTES
        descriptor += 20
    return None


def address_of(callback: Any) -> int:
    """Return the address of a ctypes callback, and keep the callback alive for the life of the process."""
    _callbacks.append(callback)
    return ctypes.cast(callback, c_void_p).value or 0


def redirect(slot: c_void_p, callback: Any) -> None:
    """Make an entry of an import table or a method table point to a ctypes callback, although it is read-only."""
    protection = c_uint32()
    if not _kernel32.VirtualProtect(byref(slot), c_size_t(POINTER_BYTES), _PAGE_EXECUTE_READWRITE, byref(protection)):
        raise ctypes.WinError(ctypes.get_last_error())
    slot.value = address_of(callback)
    _kernel32.VirtualProtect(byref(slot), c_size_t(POINTER_BYTES), protection, byref(protection))
