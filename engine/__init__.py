"""Everything below the window and the commands. Nothing here imports Qt."""

import sys

__version__ = "0.1.0"

if sys.platform == "win32":
    from engine.windows.cpp_runtime import load_cpp_runtime

    load_cpp_runtime()  # here, because each of our processes needs it before it imports any native library
