"""Where the app keeps its data."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    chosen = os.environ.get("DMLCHAT_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("dmlchat", appauthor=False)


def adapters() -> Path:
    return home() / "adapters"


def runtimes() -> Path:
    return home() / "runtimes"
