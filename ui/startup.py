"""Start and end the process: prepare it for opening a window, or tell the user why the app cannot start.

This module uses only the standard library, because it has to work when Qt or another library is missing.
"""

import ctypes
import os
import re
import sys
import threading
import time
from typing import NoReturn

VC_RUNTIME_URL = "https://aka.ms/vs/17/release/vc_redist.x64.exe"
QT_PACKAGES = (
    "On Debian or Ubuntu, run: sudo apt install libegl1 libgl1 libglib2.0-0 libfontconfig1 libdbus-1-3 "
    "libxkbcommon-x11-0 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0\n"
    "On Fedora: sudo dnf install libglvnd-egl libglvnd-glx glib2 fontconfig dbus-libs libxkbcommon-x11 "
    "xcb-util-cursor xcb-util-wm xcb-util-keysyms"
)
_BLOCKED = 4551  # Windows' error for a file that App Control does not allow
_NOT_LOADED = 126, 1114  # its errors for a DLL that is missing, and for one that failed to start
_LAST_WAIT_S = 0.5  # for background work to notice that it was cancelled, and tidy up
_REINSTALL = (
    "Run its installer or unpack its zip again. In a clone, delete the folder .venv and start it with 'python run.py'."
)
_WITHOUT_A_WINDOW = 'The commands need no window: try dmlchat ask "Hello" (from a clone: python3 run.py ask "Hello").'


def fail(message: str) -> NoReturn:
    """Show the message, in a message box if there is no console on Windows, and end the process at once."""
    if sys.platform == "win32" and sys.stderr is None:  # started without a console
        ctypes.windll.user32.MessageBoxW(None, message, "DML Chat cannot start", 0x10)
    else:
        print(message, file=sys.stderr, flush=True)
    os._exit(1)  # Qt's handler for fatal errors calls this too, and Qt aborts if that handler returns


def finish(status: int) -> int:
    """Return the exit status, or end the process with it at once if abandoned work is still running on a thread.

    Python's own shutdown would tear down the native code that such a thread is in, which can abort the process.
    """
    deadline_s = time.monotonic() + _LAST_WAIT_S
    for thread in threading.enumerate():
        if thread.name == "background work":  # as engine.base.background names them
            thread.join(max(0, deadline_s - time.monotonic()))
            if thread.is_alive():
                os._exit(status)  # all output is flushed as it is written
    return status


def require_display() -> None:
    """On Linux, end the process with advice if there is no display to open a window on."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        fail(
            "DML Chat cannot open its window: there is no display (neither DISPLAY nor WAYLAND_DISPLAY is set). "
            f"Start it from a desktop session, or connect with ssh -X.\n{_WITHOUT_A_WINDOW}"
        )


def claim_taskbar_icon() -> None:
    """Give the app its own place in Windows' taskbar. Otherwise it is grouped with Python, under Python's icon."""
    if sys.platform == "win32" and not sys.orig_argv[0].lower().endswith("dml chat.exe"):  # which has its own
        ctypes.windll.shell32.SetCurrentProcessExplicitAppUserModelID("DMLChat")


def explain_import_error(error: ImportError | OSError) -> str:
    """Return a message that says which library failed to load, and how to install it."""
    if isinstance(error, ModuleNotFoundError):
        return f"DML Chat cannot start: the library {error.name} is not installed in this Python.\n{_REINSTALL}"
    if missing := re.search(r"(lib[\w.+-]+\.so[\d.]*): ", str(error)):
        return f"DML Chat cannot start: the system library {missing[1]} is missing.\n{QT_PACKAGES}\n{_WITHOUT_A_WINDOW}"
    if _is_blocked(error):
        return (
            f"DML Chat cannot start: {error}\nWindows blocked one of its files, because that is not signed by a "
            "publisher that it trusts. This comes from Smart App Control, or from your organisation's App Control "
            "policy. The file is not damaged. Use a signed build, or ask your administrator to allow it."
        )
    if "DLL load failed" in str(error) or getattr(error, "winerror", None) in _NOT_LOADED:
        return (
            f"DML Chat cannot start: {error}\nThis usually means that the Microsoft Visual C++ runtime is missing "
            f"or old. Install it from {VC_RUNTIME_URL} and start DML Chat again."
        )
    return f"DML Chat cannot start: {error}\nIts installation is damaged. {_REINSTALL}"


def _is_blocked(error: Exception) -> bool:
    """Return whether App Control refused a file.

    An ImportError has no error number, only Windows' sentence for it, which is in the user's language.
    """
    sentences = ["Application Control policy"]
    if sys.platform == "win32" and (translated := ctypes.FormatError(_BLOCKED)) != "<no description>":
        sentences.append(translated.strip(" ."))
    return getattr(error, "winerror", None) == _BLOCKED or any(sentence in str(error) for sentence in sentences)


def explain_platform_failure(plugin_path: str) -> str:
    """Return a message that says why Qt's platform plugin did not start.

    On Linux, Qt gives the same error for a missing system library and for a display that does not answer. Loading the
    plugin at `plugin_path` ourselves tells the two apart.
    """
    if sys.platform != "linux":
        return (
            "DML Chat cannot open its window: Qt's platform plugin did not start. Unset QT_QPA_PLATFORM, or reinstall."
        )
    try:
        ctypes.CDLL(plugin_path)
    except OSError as error:
        return explain_import_error(error)
    settings = ", ".join(
        f"{name}={os.environ.get(name, '')}" for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    )
    return (
        f"DML Chat cannot open its window: the display does not answer ({settings}). "
        f"Start it from a desktop session, or correct these variables.\n{_WITHOUT_A_WINDOW}"
    )
