"""A second Python environment that a test may damage. It borrows this one's libraries, and can shadow them."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import command


def bare_python(folder):
    venv.create(folder, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    site = Path(paths["purelib"])
    (site / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]), encoding="utf-8")
    return Path(paths["scripts"], "python.exe" if sys.platform == "win32" else "python"), site


def run_in(python, *arguments):
    done = subprocess.run([python, *command(*arguments, "--json")[1:]], input=b"", capture_output=True)
    assert done.stdout, done.stderr.decode()
    return json.loads(done.stdout)
