"""List, export, rescue and import 10,000 chats, or 100,000, each with its own command."""

import os

from benchmarks.growth import Figures
from benchmarks.growth._chats import store_chats
from benchmarks.growth._commands import run_command
from engine.base import paths
from engine.chats.store import history_path


def measure(scale: int) -> Figures:
    store_chats(10_000 * scale)
    export, figures = paths.home() / "chats.json", {"history, MB": history_path().stat().st_size / 2**20}

    def record(name: str, *arguments: object) -> None:
        figures[f"{name}, s"], figures[f"{name}, MB"] = run_command("chats", *arguments)

    record("list", "list")
    record("list --json", "list", "--json")
    record("export", "export", "--all", "--out", export)
    os.truncate(history_path(), history_path().stat().st_size * 6 // 10)
    record("rescue", "list")
    os.environ["DMLCHAT_HOME"] = str(paths.home() / "elsewhere")
    record("import", "import", export)
    return figures
