"""Attach to the worker as a debugger, to capture its debug output and the place where it crashes.

DirectML says why it refused something only through OutputDebugString. And only a debugger can see where a fatal
exception happened without running code in the dying process.
"""

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
import struct
from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path

from engine.windows.com import system_dll
from engine.windows.processes import check

_EXCEPTION, _CREATE_PROCESS, _EXIT_PROCESS, _LOAD_DLL, _DEBUG_STRING = 1, 3, 5, 6, 8
_HANDLED, _NOT_HANDLED, _BREAKPOINT = 0x00010002, 0x80010001, 0x80000003
_EVENT_BYTES, _DETAILS_AT, _RECORD_BYTES = 176, 16, 152  # DEBUG_EVENT, its union, and an EXCEPTION_RECORD
_CONTEXT_BYTES, _CONTEXT_FLAGS_AT, _CONTEXT_ALL = 1232, 48, 0x10001F
_THREAD_GET_CONTEXT = 0x0008

_kernel32 = system_dll("kernel32.dll")
_kernel32.OpenThread.restype = c_void_p


@dataclass(frozen=True)
class Fault:
    """An exception that nothing in the process handled: its status code, and where it happened."""

    code: int
    module: str | None
    offset: int  # from the start of the module, or the absolute address if it is in no module


class Debugger:
    """Debugs one process. `on_text` gets its debug output, and a crash sets `fault` and writes any `minidump`."""

    def __init__(self, pid: int, on_text: Callable[[str], None], minidump: Path | None) -> None:
        self._pid, self._on_text, self._minidump = pid, on_text, minidump
        self._process = c_void_p()
        self.fault: Fault | None = None

    def run(self, on_attached: Callable[[], None]) -> None:
        """Attach, and handle debug events until the process has ended. Windows requires one thread to do both."""
        check(_kernel32.DebugActiveProcess(self._pid))
        event, attached = ctypes.create_string_buffer(_EVENT_BYTES), False
        while _kernel32.WaitForDebugEvent(event, -1):
            kind, pid, thread = struct.unpack_from("III", event)
            answer = _HANDLED
            if kind in (_CREATE_PROCESS, _LOAD_DLL):
                file, process = struct.unpack_from("QQ", event, _DETAILS_AT)
                if file:
                    _kernel32.CloseHandle(c_void_p(file))
                if kind == _CREATE_PROCESS:
                    self._process = c_void_p(process)
            elif kind == _DEBUG_STRING:
                self._read_string(event)
            elif kind == _EXCEPTION and not attached and struct.unpack_from("I", event, _DETAILS_AT)[0] == _BREAKPOINT:
                attached = True  # attaching ends with one breakpoint
                on_attached()
            elif kind == _EXCEPTION:
                answer = _NOT_HANDLED  # the worker's own handlers must run as they would without us
                if not struct.unpack_from("I", event, _DETAILS_AT + _RECORD_BYTES)[0]:  # no handler took it
                    self._record_fault(event, thread)
            _kernel32.ContinueDebugEvent(pid, thread, c_uint32(answer))
            if kind == _EXIT_PROCESS:
                return

    def _read_string(self, event: "ctypes.Array[ctypes.c_char]") -> None:
        address, _, size = struct.unpack_from("QHH", event, _DETAILS_AT)  # always ANSI with this wait call
        text = ctypes.create_string_buffer(size + 1)
        _kernel32.ReadProcessMemory(self._process, c_void_p(address), text, c_size_t(size), None)
        self._on_text(text.value.decode("mbcs"))

    def _record_fault(self, event: "ctypes.Array[ctypes.c_char]", thread: int) -> None:
        code, _, _, address = struct.unpack_from("IIQQ", event, _DETAILS_AT)
        region, name = (c_size_t * 6)(), ctypes.create_unicode_buffer(1024)  # MEMORY_BASIC_INFORMATION
        _kernel32.VirtualQueryEx(self._process, c_void_p(address), region, c_size_t(ctypes.sizeof(region)))
        if _kernel32.K32GetMappedFileNameW(self._process, c_void_p(address), name, len(name)):
            self.fault = Fault(code, name.value.rpartition("\\")[2], address - region[1])
        else:
            self.fault = Fault(code, None, address)
        if self._minidump:
            try:
                self._write_minidump(self._minidump, ctypes.addressof(event) + _DETAILS_AT, thread)
            except OSError as error:
                self._minidump.unlink(missing_ok=True)
                self._on_text(f"The minidump could not be written: {error}")

    def _write_minidump(self, path: Path, record_address: int, thread: int) -> None:
        space = ctypes.create_string_buffer(_CONTEXT_BYTES + 16)
        context = ctypes.addressof(space) + -ctypes.addressof(space) % 16
        c_uint32.from_address(context + _CONTEXT_FLAGS_AT).value = _CONTEXT_ALL
        handle = c_void_p(check(_kernel32.OpenThread(_THREAD_GET_CONTEXT, False, thread)))
        _kernel32.GetThreadContext(handle, c_void_p(context))
        _kernel32.CloseHandle(handle)
        pointers = (c_void_p * 2)(record_address, context)
        exception = struct.pack("<IQI", thread, ctypes.addressof(pointers), False)  # packed to four bytes
        with path.open("wb") as file:
            target = c_void_p(msvcrt.get_osfhandle(file.fileno()))
            check(
                system_dll("dbghelp.dll").MiniDumpWriteDump(self._process, self._pid, target, 0, exception, None, None)
            )
