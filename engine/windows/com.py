"""Call COM methods through ctypes, by their index in the interface's method table (vtable)."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import uuid
from collections.abc import Callable
from ctypes import byref, c_uint32, c_void_p
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing import Self

POINTER_BYTES = ctypes.sizeof(c_void_p)
_QUERY_INTERFACE, _ADD_REF, _RELEASE = 0, 1, 2


def guid(text: str) -> bytes:
    """Return a GUID's bytes in the layout that COM expects."""
    return uuid.UUID(text).bytes_le


def failed(hresult: int) -> bool:
    return bool(hresult & 0x80000000)


def system_dll(name: str) -> ctypes.WinDLL:
    """Load a Windows DLL from System32 only, so that a file in the current folder can never take its place."""
    return ctypes.WinDLL(name, use_last_error=True, winmode=0x800)


class Interface:
    """Owns one reference to a COM object. As a context manager, it releases the reference at the end."""

    def __init__(self, address: int) -> None:
        self.address = address

    @classmethod
    def receive(cls, function: Callable[[Any], int]) -> Self | None:
        """Call `function` with an output pointer, and wrap the object that it gives. Return None if it fails."""
        out = c_void_p()
        return None if failed(function(byref(out))) or not out.value else cls(out.value)

    @classmethod
    def borrow(cls, address: int) -> Self:
        """Wrap an object that someone else owns, adding a reference of our own."""
        interface = cls(address)
        interface.call(_ADD_REF)
        return interface

    def slot(self, index: int) -> c_void_p:
        """Return the entry at `index` in the object's method table."""
        return c_void_p.from_address(ctypes.c_size_t.from_address(self.address).value + index * POINTER_BYTES)

    def call(self, index: int, *arguments: Any, returns: Any = c_uint32) -> int:
        """Call the method at `index` in the method table, with integer or pointer arguments.

        On x64 every such argument takes one register, so all of them can be declared as pointers.
        """
        prototype = ctypes.WINFUNCTYPE(returns, c_void_p, *[c_void_p] * len(arguments))
        result: int = prototype(self.slot(index).value or 0)(self.address, *arguments)
        return result

    def query(self, iid: bytes) -> Interface | None:
        """Return another of the object's interfaces, as QueryInterface does, or None if it has no such interface."""
        return Interface.receive(lambda out: self.call(_QUERY_INTERFACE, iid, out))

    def release(self) -> None:
        self.call(_RELEASE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
