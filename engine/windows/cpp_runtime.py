"""Load the Visual C++ library, which the runtime needs and which python.org's Python does not bring.

A process holds one msvcp140.dll, the first that it loads, and code crashes in one that is older than its compiler. Qt's
package shiboken6 ships a copy, so a new PC needs no installer for it.
"""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import importlib.util
import os
from pathlib import Path

from engine.windows.modules import file_version

_LIBRARY = "msvcp140.dll"
# A plug-in's own imports are not looked for beside Python. WebGPU needs the last of these, which shiboken6 lacks.
_COMPANIONS = "msvcp140_1.dll", "msvcp140_2.dll", "msvcp140_atomic_wait.dll"
_VARIABLE = "DMLCHAT_CPP_RUNTIME"  # tells a worker on another release, which cannot see our packages


def load_cpp_runtime() -> None:
    """Load the newest copy of those that Windows, Python and shiboken6 have. If none loads, later imports say so."""
    if (qt := importlib.util.find_spec("shiboken6")) and qt.origin:
        os.environ[_VARIABLE] = str(Path(qt.origin).parent)
    system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
    folders = [system, Path(sys.base_prefix), *map(Path, filter(None, [os.environ.get(_VARIABLE)]))]
    versions = {folder: version for folder in folders if (version := file_version(str(folder / _LIBRARY)))}
    for folder in sorted(versions, key=lambda each: [-int(part) for part in versions[each].split(".")]):
        with contextlib.suppress(OSError):
            for name in _LIBRARY, *(each for each in _COMPANIONS if (folder / each).exists()):
                ctypes.WinDLL(str(folder / name))
            return
