"""Keep the latest run on disk, so that a report can be made after the app or the command has ended."""

from pathlib import Path

import msgspec

from engine.base.files import read_json, write_json
from engine.case import Case, Outcome

LAST_RUN_VERSION = 2  # with the Case's format


class Run(msgspec.Struct, frozen=True, kw_only=True):
    version: int = LAST_RUN_VERSION
    case: Case
    outcome: Outcome | None = None
    guarded: bool = True  # whether chat's guards were on


def read_last_run(home: Path) -> Run | None:
    path = home / "last-run.json"
    return read_json(path, Run, version=LAST_RUN_VERSION) if path.exists() else None


def write_last_run(home: Path, run: Run) -> None:
    write_json(home / "last-run.json", run)
