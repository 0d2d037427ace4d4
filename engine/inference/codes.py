"""Name and explain HRESULTs, NTSTATUS values, signals and exit codes, in the same words on every platform."""

import functools
import signal
import sys
import tomllib
from typing import Any

import resources
from engine.case import ExitStatus

_FACILITIES = {0: "general", 4: "interface-specific", 0x13: ".NET", 0x876: "Direct3D", 0x87A: "DXGI"}
_FACILITIES |= {0x87C: "Direct3D 11", 0x87E: "Direct3D 12", 0x880: "DXCore"}
_FACILITY_WIN32 = 7


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(resources.read_text("codes.toml"))


def windows_code(code: int) -> tuple[str, str]:
    """Return the name and the meaning of an HRESULT or an NTSTATUS, signed or not."""
    code &= 0xFFFFFFFF
    if known := _table()["windows"].get(f"{code:08X}"):
        return f"0x{code:08X} {known[0]}", known[1]
    facility, number = (code >> 16) & 0xFFF, code & 0xFFFF
    if code >> 30 == 3:
        meaning = f"an NTSTATUS error that DML Chat does not know (facility {facility}, number {number})"
    elif facility == _FACILITY_WIN32:
        meaning = f"Windows error {number}; 'net helpmsg {number}' prints its text"
    else:
        source = _FACILITIES.get(facility, facility)
        meaning = f"an HRESULT that DML Chat does not know ({source} facility, number {number})"
    return f"0x{code:08X}", meaning


def known_windows_codes() -> list[int]:
    return [int(digits, 16) for digits in _table()["windows"]]


def runtime_statuses() -> dict[str, str]:
    """Return the meaning of each of ONNX Runtime's statuses, such as INVALID_GRAPH."""
    statuses: dict[str, str] = _table()["runtime"]
    return statuses


def signal_meaning(name: str) -> str:
    meaning: str = _table()["signals"].get(name, "it was ended by this signal")
    return meaning


def exit_status(code: int) -> ExitStatus:
    """Decode a return code of this platform's subprocess module."""
    if code < 0 and sys.platform != "win32":
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return ExitStatus(code, name, signal_meaning(name))
    if code & 0x80000000 and code & 0xFFFFFFFF != 0xFFFFFFFF:
        return ExitStatus(code, *windows_code(code))
    if code == 3 and sys.platform == "win32":
        return ExitStatus(code, "exit code 3", signal_meaning("SIGABRT"))
    return ExitStatus(code, f"exit code {code}", "it was ended from outside, or quit by itself")
