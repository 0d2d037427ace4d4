"""Read the text that this process's console shows, which includes what other programs wrote to it."""

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
from ctypes import byref, c_uint32, c_void_p

from engine.windows.com import system_dll


def is_console(descriptor: int) -> bool:
    """Return whether a stream is a console. `os.isatty` says that of the device NUL too."""
    return bool(
        system_dll("kernel32.dll").GetConsoleMode(c_void_p(msvcrt.get_osfhandle(descriptor)), byref(c_uint32()))
    )


def shown_lines(descriptor: int) -> list[str]:
    """Return the console's lines down to the cursor. A row that is full is taken to go on in the next."""
    kernel32, handle = system_dll("kernel32.dll"), c_void_p(msvcrt.get_osfhandle(descriptor))
    state = (ctypes.c_int16 * 11)()  # CONSOLE_SCREEN_BUFFER_INFO: the size, and then the cursor
    if not kernel32.GetConsoleScreenBufferInfo(handle, state):
        return []
    width, lines, read = state[0], [""], c_uint32()
    for row in range(state[3] + 1):
        cells = ctypes.create_unicode_buffer(width + 1)
        kernel32.ReadConsoleOutputCharacterW(handle, cells, width, c_uint32(row << 16), byref(read))
        text = cells.value[: read.value]
        # One space at the end may lie between two words of a wrapped line.
        lines[-1:] = [lines[-1] + text] if text[-2:].strip() else [(lines[-1] + text).rstrip(), ""]
    return [line for line in lines if line]
