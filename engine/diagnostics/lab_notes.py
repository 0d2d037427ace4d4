"""Keep what the lab's tools found out about one failure, so that its report and its issue hold all of it."""

import contextlib
import hashlib
from pathlib import Path, PureWindowsPath

import msgspec
from msgspec.structs import asdict, replace

from engine.base.errors import TooNewError, UserError
from engine.base.formats import JsonFormat
from engine.case import Outcome
from engine.diagnostics.last_run import Run
from engine.diagnostics.signature import signature_of

NOTES_VERSION = 1
NOTES_FILE = "last-findings.json"


class LabNotes(msgspec.Struct, frozen=True):
    """Each tool's conclusions, as sentences. They quote no prompt."""

    replay: list[str] = []
    bisect: list[str] = []
    shrink: list[str] = []
    probe: list[str] = []
    first_bad: str | None = None  # the package and its version
    last_good: str | None = None
    script: str | None = None  # holds a graph that shows the fault, and so needs no model


class _Saved(msgspec.Struct, kw_only=True):
    version: int = NOTES_VERSION
    failure: list[str]
    notes: LabNotes


_FORMAT = JsonFormat(_Saved, NOTES_VERSION)


def add_notes(home: Path, run: Run, notes: LabNotes) -> None:
    """Save notes on a failed run. Those of other tools are kept if they concern the same failure of the same model."""
    if run.outcome and run.outcome.status != "ok":
        merged = replace(
            notes_for(home, run, run.outcome), **{key: value for key, value in asdict(notes).items() if value}
        )
        with contextlib.suppress(TooNewError):
            _FORMAT.write(home / NOTES_FILE, _Saved(failure=_failure(run, run.outcome), notes=merged))


def notes_for(home: Path, run: Run, outcome: Outcome) -> LabNotes:
    with contextlib.suppress(UserError, FileNotFoundError):
        if (saved := _FORMAT.read(home / NOTES_FILE)).failure == _failure(run, outcome):
            return saved.notes
    return LabNotes()


def _failure(run: Run, outcome: Outcome) -> list[str]:
    """Return what stays the same when a Case is shrunk, or moved to another release."""
    subject = run.program.command if run.program else PureWindowsPath(run.case.model.name).name
    signature = signature_of(outcome)
    cause = hashlib.sha256(signature.cause.encode("utf-8", "replace")).hexdigest()  # an error may quote a prompt
    return [subject, outcome.device.provider if outcome.device else "", signature.status, cause]
