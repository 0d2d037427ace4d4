"""Prepare the folder through which engine.programs.inside watches a Python program, and read what it left there."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import msgspec

import engine
from engine.shared_types import Severity

_FILE_LIMIT_BYTES = 2**24
# Any Python that the program starts runs this, and an old one could not parse the hook.
_LOADER = """import os, sys
if sys.version_info >= (3, 9):
    with open(os.path.join(os.path.dirname(__file__), "inside.txt"), "rb") as _hook:
        exec(compile(_hook.read(), _hook.name, "exec"))
"""
_STACK_START = re.compile(r"^(?:Fatal Python error|Windows fatal exception).*", re.MULTILINE)


class PythonNotes(msgspec.Struct):
    """What one Python process did. The fields about the runtime are those of its latest call."""

    python: str  # the version and the platform
    path: list[str] = []  # its sys.path
    uses_runtime: bool = False
    stage: str = "idle"
    api: str | None = None  # "genai" or "onnxruntime"
    model: str | None = None
    providers: list[str] = []  # as the program named them
    level: str = ""  # of graph optimisation, as ONNX Runtime names it
    shapes: dict[str, list[int]] = {}
    search: dict[str, Any] = {}
    tokens: int | None = None
    luid: int | None = None
    layers: dict[str, bool] = {}
    removed: int = 0  # the HRESULT with which the GPU was lost
    traceback: list[str] = []  # of the exception that ended it
    failed: "PythonNotes | None" = None  # the notes at the latest call of the runtime that raised an error
    stack: list[str] = []  # faulthandler's
    pid: int = 0


def prepare(folder: Path, inherited: dict[str, str], *, layers: bool, spare_layer: Path | None) -> dict[str, str]:
    """Put the hook into `folder`, and return the environment variables that make Python run it."""
    (hook := folder / "hook").mkdir()
    shutil.copyfile(Path(__file__).with_name("inside.py"), hook / "inside.txt")
    (hook / "sitecustomize.py").write_text(_LOADER, encoding="ascii")
    settings = {"folder": folder, "engine": Path(engine.__file__).parent, "layers": layers, "spare_layer": spare_layer}
    return {
        "DMLCHAT_WATCH": json.dumps(settings, default=str),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(hook), inherited.get("PYTHONPATH")))),
        "PYTHONUNBUFFERED": "1",  # a crash would lose the last lines
    }


def read_notes(folder: Path) -> list[PythonNotes]:
    """Return the notes of each Python process, the one that wrote last at the end."""
    found = []
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
        with contextlib.suppress(ValueError, msgspec.ValidationError):  # the process died while it wrote
            notes = msgspec.convert(json.loads(_read(path)), PythonNotes)
            notes.pid, parts = int(path.stem), _STACK_START.split(_read(path.with_suffix(".stack")))
            notes.stack = _theirs(parts[-1].splitlines(), folder) if len(parts) > 1 else []
            notes.traceback = [line for entry in _theirs(notes.traceback, folder) for line in entry.splitlines()]
            found.append(notes)
    return found


def read_messages(folder: Path) -> list[tuple[str, Severity, str]]:
    """Return the source, the severity and the text of each message that the hook logged."""
    messages = []
    for line in (line for path in sorted(folder.glob("*.log")) for line in _read(path).splitlines()):
        with contextlib.suppress(ValueError, msgspec.ValidationError):
            messages.append(msgspec.convert(json.loads(line), tuple[str, Severity, str]))
    return messages


def _theirs(lines: list[str], folder: Path) -> list[str]:
    kept = (line for line in lines if line.strip() and folder.name not in line and not line.startswith("Extension mod"))
    return [line.encode("utf-8", "replace").decode() for line in kept]


def _read(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(_FILE_LIMIT_BYTES).decode("utf-8", "replace")
    return ""
