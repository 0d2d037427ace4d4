"""Where the app keeps its data."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """Return the app's data folder: the one that DMLCHAT_HOME names, or else the platform's usual place."""
    chosen = os.environ.get("DMLCHAT_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("dmlchat", appauthor=False)


def adapters() -> Path:
    """Return the folder of the LoRA adapters that the user has added."""
    return home() / "adapters"


def runtimes() -> Path:
    """Return the folder of the runtime releases that are installed beside the app's own."""
    return home() / "runtimes"
