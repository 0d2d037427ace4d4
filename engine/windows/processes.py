"""Make sure that a worker ends when the app does, and that it crashes without showing a dialog."""

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import c_void_p

from engine.windows.com import system_dll

_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x0001, 0x0100
_FAIL_CRITICAL_ERRORS, _NO_FAULT_BOX, _NO_OPEN_FILE_BOX = 0x0001, 0x0002, 0x8000

_kernel32 = system_dll("kernel32.dll")
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = c_void_p


def check(result: int | None) -> int:
    """Return the result of a Windows call, or raise the thread's last error if the result is zero or NULL."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Job:
    """A Windows job object that kills one process when it is closed. Windows closes it when we exit, even in a crash.

    Each process needs a job of its own. A venv's launcher has already put the process in a job, so ours becomes nested
    in that one, and can then take no process from another launcher.
    """

    def __init__(self, pid: int) -> None:
        self._handle = c_void_p(check(_kernel32.CreateJobObjectW(None, None)))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = _KILL_ON_JOB_CLOSE
        check(
            _kernel32.SetInformationJobObject(self._handle, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits))
        )
        process = c_void_p(check(_kernel32.OpenProcess(_PROCESS_TERMINATE | _PROCESS_SET_QUOTA, False, pid)))
        try:
            check(_kernel32.AssignProcessToJobObject(self._handle, process))
        finally:
            _kernel32.CloseHandle(process)

    def close(self) -> None:
        _kernel32.CloseHandle(self._handle)


def isolate_this_process() -> None:
    """Switch off Windows' error dialogs, and stop it from searching the current folder for DLLs.

    A crash dialog would look like a hang, and a model's folder must never supply a DLL.
    """
    _kernel32.SetErrorMode(_FAIL_CRITICAL_ERRORS | _NO_FAULT_BOX | _NO_OPEN_FILE_BOX)
    _kernel32.SetDllDirectoryW("")
