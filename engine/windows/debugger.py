"""Be the debugger of the worker or of another program, to capture its debug output, its DLLs and where it crashes.

DirectML says why it refused something only through OutputDebugString. And only a debugger can see where a fatal
exception happened without running code in the dying process.

A debugger hears of each exception twice: at its first chance, before the program's handlers, and again if none took it.
But .NET takes an access violation in native code, and then ends the process by itself. So the latest first chance is
kept, and counts as the fault if the process dies of it.

.NET prints an unhandled exception from a filter that Windows does not call under a debugger. So a breakpoint waits at
UnhandledExceptionFilter in such a process, and there we note the fault and stop debugging it.
"""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import struct
import threading
from collections import Counter
from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

from engine.windows.com import system_dll
from engine.windows.processes import check
from engine.windows.stopped import StoppedThread, Trap, place_of

DEBUG_PROCESS = 0x1  # the flag with which to start a program for `follow`

_EXCEPTION, _CREATE_PROCESS, _EXIT_PROCESS, _LOAD_DLL, _DEBUG_STRING = 1, 3, 5, 6, 8
_HANDLED, _NOT_HANDLED, _LET_GO = 0x00010002, 0x80010001, 0  # the last is our own
_BREAKPOINTS = 0x80000003, 0x4000001F  # each process begins with one, and a 32-bit process with the other too
_INVALID_HANDLE = 0xC0000008  # raised only under a debugger
_FAIL_FAST, _CLR_FATAL = (0xC0000602, 0xC0000409), 0x80131506
_CLR_MODULES = "coreclr.dll", "clr.dll"
_EVENT_BYTES, _DETAILS_AT, _RECORD_BYTES = 176, 16, 152  # DEBUG_EVENT, its union, and an EXCEPTION_RECORD
_THREAD_SUSPEND_RESUME = 0x2
_TICK_MS, _MOST_EXAMINED = 100, 20

_kernel32 = system_dll("kernel32.dll")
_kernel32.OpenThread.restype = c_void_p
_dbghelp_lock = threading.Lock()  # that library serves one thread at a time


@dataclass(frozen=True)
class Fault:
    """An exception: its status code, and where it happened."""

    code: int
    module: str | None
    offset: int  # from the start of the module, or the absolute address if it is in no module
    stack: list[str] = field(default_factory=list, compare=False)


@dataclass
class Debuggee:
    handle: c_void_p
    name: str
    breakpoints: set[int] = field(default_factory=set)
    has_clr: bool = False
    trap: Trap | None = None  # at UnhandledExceptionFilter
    suspect: Fault | None = None  # its latest first chance in native code


class Debugger:
    """`on_text` gets the debug output. The first crash of any process sets `fault`, and writes any `minidump`.

    Windows requires the thread that attaches to a process, or starts it, to handle its events too.
    """

    def __init__(self, on_text: Callable[[str], None], minidump: Path | None) -> None:
        self._on_text, self._minidump = on_text, minidump
        self._on_breakpoint: Callable[[], None] = lambda: None
        self._examined: Counter[Fault] = Counter()
        self.alive: dict[int, Debuggee] = {}
        self.exit_codes: dict[int, int] = {}
        self.libraries: dict[str, None] = {}  # the path of each DLL that any process loaded, in order
        self.handled: Counter[Fault] = Counter()  # the exceptions that the program survived
        self.fault: Fault | None = None
        self.crashed: tuple[int, str] | None = None  # the id and the name of the process that had it

    def attach(self, pid: int, on_attached: Callable[[], None]) -> None:
        """Attach to a running process, and handle its events until it has ended."""
        check(_kernel32.DebugActiveProcess(pid))
        self._on_breakpoint = on_attached
        self.follow(lambda: pid in self.exit_codes)

    def follow(self, is_over: Callable[[], bool]) -> None:
        """Handle the events of all the processes that this thread debugs, until `is_over` says to stop."""
        event = ctypes.create_string_buffer(_EVENT_BYTES)
        while not is_over():
            if _kernel32.WaitForDebugEvent(event, _TICK_MS):
                kind, pid, thread = struct.unpack_from("III", event)
                answer = self._handle(kind, pid, thread, event)
                if answer == _LET_GO:
                    self._let_go(pid, thread)
                else:
                    _kernel32.ContinueDebugEvent(pid, thread, c_uint32(answer))

    def end_all(self) -> None:
        """End every process. Their last events must still be handled."""
        for process in self.alive.values():
            _kernel32.TerminateProcess(process.handle, 1)

    def _handle(self, kind: int, pid: int, thread: int, event: "ctypes.Array[ctypes.c_char]") -> int:
        first, second = struct.unpack_from("QQ", event, _DETAILS_AT)
        if kind == _CREATE_PROCESS:
            self.alive[pid] = Debuggee(c_void_p(second), _take_path(first).rpartition("\\")[2])
        elif kind == _LOAD_DLL:
            self.libraries[path := _take_path(first)] = None
            if path.lower().rpartition("\\")[2] in _CLR_MODULES and not (process := self.alive[pid]).has_clr:
                process.has_clr, process.trap = True, Trap.at_unhandled_exceptions(process.handle)
        elif kind == _DEBUG_STRING:
            address, _, size = struct.unpack_from("QHH", event, _DETAILS_AT)  # always ANSI with this wait call
            text = ctypes.create_string_buffer(size + 1)
            _kernel32.ReadProcessMemory(self.alive[pid].handle, c_void_p(address), text, c_size_t(size), None)
            self._on_text(text.value.decode("mbcs", "replace"))
        elif kind == _EXCEPTION:
            return self._on_exception(pid, thread, event)
        elif kind == _EXIT_PROCESS:
            code = self.exit_codes[pid] = first & 0xFFFFFFFF
            if (suspect := self.alive[pid].suspect) and code in (suspect.code, _CLR_FATAL):
                self._blame(pid, suspect)
            del self.alive[pid]
        return _HANDLED

    def _on_exception(self, pid: int, thread: int, event: "ctypes.Array[ctypes.c_char]") -> int:
        process = self.alive[pid]
        code, _, _, address = struct.unpack_from("IIQQ", event, _DETAILS_AT)
        is_first_chance = struct.unpack_from("I", event, _DETAILS_AT + _RECORD_BYTES)[0]
        if process.trap and address == process.trap.address:
            return self._on_unhandled(pid, thread, process.trap)
        if code in _BREAKPOINTS and code not in process.breakpoints:
            process.breakpoints.add(code)
            self._on_breakpoint()
            return _HANDLED
        if code == _INVALID_HANDLE and is_first_chance:
            return _HANDLED
        if not code >> 31:  # a thread's name, Ctrl+C, and other notices
            return _NOT_HANDLED
        fault = Fault(code, *place_of(process.handle, address))
        stopped, record = StoppedThread(process.handle, pid, thread), ctypes.addressof(event) + _DETAILS_AT
        if is_first_chance:
            self.handled[fault] += 1
            # .NET goes on after a null reference in its own code, which it raises again through RaiseException.
            if code >> 28 != 0xC or not fault.module or (process.has_clr and fault.module.lower() == "kernelbase.dll"):
                process.suspect = process.suspect if code >> 28 == 0xC and fault.module else None
            elif self.fault is None:
                self._examined[fault] += 1  # a program may use such exceptions in its ordinary work
                process.suspect = (
                    self._examine(fault, stopped, record) if self._examined[fault] <= _MOST_EXAMINED else fault
                )
        elif process.has_clr and process.suspect and code in (process.suspect.code, *_FAIL_FAST, _CLR_FATAL):
            self._blame(pid, process.suspect)
        elif self.fault is None:
            self._blame(pid, self._examine(fault, stopped, record))
        return _NOT_HANDLED  # the program's own handlers must run as they would without us

    def _on_unhandled(self, pid: int, thread: int, trap: Trap) -> int:
        stopped = StoppedThread(self.alive[pid].handle, pid, thread)
        record = stopped.leave(trap)
        code, _, _, address = struct.unpack_from("IIQQ", record)
        if self.fault is None:
            fault = Fault(code, *place_of(self.alive[pid].handle, address))
            self._blame(pid, self._examine(fault, stopped, ctypes.addressof(record)))
        return _LET_GO

    def _let_go(self, pid: int, thread: int) -> None:
        """Stop debugging a process. Its thread waits meanwhile, so that it does not see a debugger."""
        handle = c_void_p(_kernel32.OpenThread(_THREAD_SUSPEND_RESUME, False, thread))
        _kernel32.SuspendThread(handle)
        _kernel32.ContinueDebugEvent(pid, thread, c_uint32(_HANDLED))
        _kernel32.DebugActiveProcessStop(pid)
        _kernel32.ResumeThread(handle)
        _kernel32.CloseHandle(handle)
        del self.alive[pid]

    def _blame(self, pid: int, fault: Fault) -> None:
        if self.fault is None:
            self.fault, self.crashed = fault, (pid, self.alive[pid].name)
            del self.handled[fault]

    def _examine(self, fault: Fault, stopped: StoppedThread, record_address: int) -> Fault:
        """Return the fault with its stack, and write the minidump. That is of no use unless it becomes `fault`."""
        stack: list[str] = []
        with _dbghelp_lock:
            with contextlib.suppress(OSError):
                stack = stopped.stack()
            try:
                if self._minidump:
                    stopped.write_minidump(self._minidump, record_address)
            except OSError as error:
                assert self._minidump
                self._minidump.unlink(missing_ok=True)
                self._on_text(f"The minidump could not be written: {error}")
        return Fault(fault.code, fault.module, fault.offset, stack)


def _take_path(file: int) -> str:
    """Return the path of a file that a debug event hands us, and close it. The event may hold none."""
    path = ctypes.create_unicode_buffer(32768)
    if file:
        _kernel32.GetFinalPathNameByHandleW(c_void_p(file), path, len(path), 0)
        _kernel32.CloseHandle(c_void_p(file))
    return path.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")
