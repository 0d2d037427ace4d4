"""Look into a process that a debugger has stopped: where an address lies, a thread's stack, and a minidump."""

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
import struct
from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from engine.windows.com import system_dll
from engine.windows.processes import check

_CONTEXT_BYTES, _CONTEXT_FLAGS_AT, _CONTEXT_ALL = 1232, 48, 0x10001F
_RIP_AT, _RBP_AT, _RSP_AT, _RCX_AT, _RECORD_BYTES = 0xF8, 0xA0, 0x98, 0x80, 152
_THREAD_GET_AND_SET_CONTEXT, _AMD64, _FLAT_ADDRESS = 0x0018, 0x8664, 3
# Symbols are never needed, so none is loaded, and no symbol server is asked.
_DEFERRED_LOADS, _IGNORE_SYMBOL_PATH, _NO_PROMPTS = 0x4, 0x1000, 0x80000
_MOST_FRAMES = 48

_kernel32 = system_dll("kernel32.dll")
_kernel32.OpenThread.restype = c_void_p


def place_of(process: c_void_p, address: int) -> tuple[str | None, int]:
    """Return the module that holds an address and the offset in it, or None and the address itself."""
    region, name = (c_size_t * 6)(), ctypes.create_unicode_buffer(1024)  # MEMORY_BASIC_INFORMATION
    _kernel32.VirtualQueryEx(process, c_void_p(address), region, c_size_t(ctypes.sizeof(region)))
    if _kernel32.K32GetMappedFileNameW(process, c_void_p(address), name, len(name)):
        return name.value.rpartition("\\")[2], address - region[1]
    return None, address


@dataclass(frozen=True)
class Trap:
    """A breakpoint in another process."""

    address: int
    original: bytes

    @staticmethod
    def at_unhandled_exceptions(process: c_void_p) -> "Trap | None":
        """Set one at UnhandledExceptionFilter, which is where it is in ours unless the process has 32 bits."""
        address = ctypes.cast(system_dll("kernelbase.dll").UnhandledExceptionFilter, c_void_p).value or 0
        if _read(process, address, 16).raw != ctypes.string_at(address, 16):
            return None
        _write(process, address, b"\xcc")
        return Trap(address, ctypes.string_at(address, 1))


class StoppedThread:
    """A thread's registers, at the moment of an exception."""

    def __init__(self, process: c_void_p, pid: int, thread: int) -> None:
        self._process, self._pid, self._thread = process, pid, thread
        self._space = ctypes.create_string_buffer(_CONTEXT_BYTES + 16)
        self._context = ctypes.addressof(self._space) + -ctypes.addressof(self._space) % 16
        self._registers: bytes | None = None

    def leave(self, trap: Trap) -> "ctypes.Array[ctypes.c_char]":
        """Remove the trap that the thread has hit, and return the EXCEPTION_RECORD that the filter was given.

        The registers then are those of that exception.
        """
        self._read_registers()
        _write(self._process, trap.address, trap.original)
        c_uint64.from_address(self._context + _RIP_AT).value = trap.address
        self._call_with_context(_kernel32.SetThreadContext)
        pointers = _read(self._process, c_uint64.from_address(self._context + _RCX_AT).value, 16)
        record, registers = struct.unpack("QQ", pointers)
        self._registers = _read(self._process, registers, _CONTEXT_BYTES).raw
        return _read(self._process, record, _RECORD_BYTES)

    def stack(self) -> list[str]:
        """Return the thread's frames as module+offset, the innermost first. Code without unwind tables ends it."""
        self._read_registers()
        helper, frames = system_dll("dbghelp.dll"), list[str]()
        helper.SymSetOptions(_DEFERRED_LOADS | _IGNORE_SYMBOL_PATH | _NO_PROMPTS)
        check(helper.SymInitializeW(self._process, "", True))
        frame = (c_uint64 * 33)()  # STACKFRAME64, which begins with addresses of two words each
        for word, at in (0, _RIP_AT), (4, _RBP_AT), (6, _RSP_AT):
            frame[word], frame[word + 1] = c_uint64.from_address(self._context + at).value, _FLAT_ADDRESS << 32
        lookups = helper.SymFunctionTableAccess64, helper.SymGetModuleBase64
        while len(frames) < _MOST_FRAMES:
            if not (
                helper.StackWalk64(_AMD64, self._process, None, frame, c_void_p(self._context), None, *lookups, None)
                and frame[0]
            ):
                break
            module, offset = place_of(self._process, frame[0])
            frames.append(f"{module}+0x{offset:X}" if module else f"0x{offset:X}")
            if module is None and len(frames) > 1:
                break
        helper.SymCleanup(self._process)
        return frames

    def write_minidump(self, path: Path, record_address: int) -> None:
        """Write the process's stacks and modules, with the EXCEPTION_RECORD at that address in our own memory."""
        self._read_registers()
        pointers = (c_void_p * 2)(record_address, self._context)
        exception = struct.pack("<IQI", self._thread, ctypes.addressof(pointers), False)  # packed to four bytes
        with path.open("wb") as file:
            target = c_void_p(msvcrt.get_osfhandle(file.fileno()))
            check(
                system_dll("dbghelp.dll").MiniDumpWriteDump(self._process, self._pid, target, 0, exception, None, None)
            )

    def _read_registers(self) -> None:
        if self._registers:
            ctypes.memmove(self._context, self._registers, _CONTEXT_BYTES)
        c_uint32.from_address(self._context + _CONTEXT_FLAGS_AT).value = _CONTEXT_ALL
        if not self._registers:
            self._call_with_context(_kernel32.GetThreadContext)

    def _call_with_context(self, function: Callable[..., int]) -> None:
        handle = c_void_p(check(_kernel32.OpenThread(_THREAD_GET_AND_SET_CONTEXT, False, self._thread)))
        function(handle, c_void_p(self._context))
        _kernel32.CloseHandle(handle)


def _read(process: c_void_p, address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    data = ctypes.create_string_buffer(size)
    _kernel32.ReadProcessMemory(process, c_void_p(address), data, c_size_t(size), None)
    return data


def _write(process: c_void_p, address: int, code: bytes) -> None:
    _kernel32.WriteProcessMemory(process, c_void_p(address), code, c_size_t(len(code)), None)
    _kernel32.FlushInstructionCache(process, c_void_p(address), c_size_t(len(code)))
