"""Start one of the engine's modules as a child process, which takes requests and answers them through its pipes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

_ROOT = Path(__file__).parents[2]


def serving_script(module: str) -> str:
    """Return the script that calls a module's function `serve`."""
    return f"import sys; sys.path.insert(0, sys.argv[1]); import {module} as child; child.serve()"


def start_child(script: str) -> subprocess.Popen[bytes]:
    """Start a script on our own Python. It gets no console window, and Ctrl+C in a terminal is left to the app."""
    return subprocess.Popen(
        [sys.executable, "-E", "-P", "-c", script, str(_ROOT)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def private_pipes() -> tuple[BinaryIO, BinaryIO]:
    """In the child, return the pipes from and to the app, moved to where no library reads them or prints into them."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    for standard in 0, 1:
        os.dup2(null, standard)
    return pipes
