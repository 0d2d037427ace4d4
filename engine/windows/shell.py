"""Find the Start menu's folder, and write shortcuts into it."""

import sys

assert sys.platform == "win32"

import ctypes
from pathlib import Path

from engine.windows.com import Interface, failed, guid, system_dll

_SHELL_LINK = guid("00021401-0000-0000-c000-000000000046")
_I_SHELL_LINK = guid("000214f9-0000-0000-c000-000000000046")
_I_PERSIST_FILE = guid("0000010b-0000-0000-c000-000000000046")
_SET_DESCRIPTION, _SET_ICON_LOCATION, _SET_PATH, _SAVE = 7, 17, 20, 6
_IN_PROCESS, _PROGRAMS, _MAX_PATH = 1, 2, 260


def programs_folder() -> Path:
    """Return the Programs folder of the current user's Start menu."""
    buffer = ctypes.create_unicode_buffer(_MAX_PATH)
    if (result := system_dll("shell32").SHGetFolderPathW(None, _PROGRAMS, None, 0, buffer)) != 0:
        raise ctypes.WinError(result)
    return Path(buffer.value)


def write_link(path: Path, target: Path, icon: Path, description: str) -> None:
    """Write a shortcut (a .lnk file) at `path` that starts `target`."""
    ole = system_dll("ole32")
    ole.CoInitialize(None)
    link = Interface.receive(lambda out: ole.CoCreateInstance(_SHELL_LINK, None, _IN_PROCESS, _I_SHELL_LINK, out))
    file = link and link.query(_I_PERSIST_FILE)
    if link is None or file is None:
        raise OSError("Windows' shell cannot make a link")
    with link, file:
        link.call(_SET_PATH, str(target))
        link.call(_SET_ICON_LOCATION, str(icon), 0)
        link.call(_SET_DESCRIPTION, description)
        if failed(result := file.call(_SAVE, str(path), 1)):
            raise ctypes.WinError(ctypes.c_int32(result).value)
