"""Where the app keeps its data."""

import functools
import os
import sys
from pathlib import Path

import platformdirs

_STORE_PYTHON = "PythonSoftwareFoundation.Python."


def home() -> Path:
    """Return the app's data folder: DMLCHAT_HOME, a folder `data` beside a portable copy, or else the usual place."""
    if chosen := os.environ.get("DMLCHAT_HOME"):
        return Path(chosen).expanduser().absolute()
    if (installed := bundle()) and (portable := installed.parent / "data").is_dir():
        return portable
    usual = platformdirs.user_data_path("dmlchat", appauthor=False)
    return _on_windows(usual, sys.base_prefix) if sys.platform == "win32" else usual


@functools.cache
def bundle() -> Path | None:
    """Return the folder of the Python that the installer or the zip brought, or None if the app runs on another."""
    return Path(sys.prefix) if Path(sys.prefix, "setup_steps.py").exists() else None


@functools.cache
def _on_windows(usual: Path, python: str) -> Path:
    """Return the data folder's real path. Windows redirects what the Microsoft Store's Python writes to `usual`."""
    if _STORE_PYTHON in python:
        usual.mkdir(parents=True, exist_ok=True)
        return usual.resolve()
    redirected = usual.parent.glob(f"Packages/{_STORE_PYTHON}*/LocalCache/Local/{usual.name}")
    return usual if usual.exists() else max(redirected, key=lambda path: path.stat().st_mtime, default=usual)


def adapters() -> Path:
    """Return the folder of the LoRA adapters that the user has added."""
    return home() / "adapters"


def runtimes() -> Path:
    """Return the folder of the runtime releases that are installed beside the app's own."""
    return home() / "runtimes"
