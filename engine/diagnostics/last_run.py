"""Keep the latest run on the disk, so that a report can be made of it after the app or the command has ended."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

import msgspec
from msgspec.structs import replace

from engine.base.errors import UserError, describe
from engine.base.formats import JsonFormat
from engine.case import Case, Outcome, take_unknown_options
from engine.diagnostics.records import Program

LAST_RUN_VERSION = 3  # an earlier file reads as it is


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """A Case and, if it has been run, what came of it. A report is made of one."""

    version: int = LAST_RUN_VERSION
    case: Case
    outcome: Outcome | None = None
    guarded: bool = True  # whether chat's safety checks were on; the name is that of a released field
    is_private: bool = False  # it is saved without what the user and the model wrote
    program: Program | None = None  # the Case then describes what that program asked of the runtime


_FORMAT = JsonFormat(Run, LAST_RUN_VERSION)


class LastRun:
    """The latest run. Its methods wait for the disk, and any thread may call them."""

    def __init__(self, home: Path) -> None:
        self.path = home / "last-run.json"
        self._run: Run | None = None  # this process's own, which another process cannot replace
        self._lock = threading.Lock()

    def to_report(self, case: Case | None = None) -> Run | None:
        """Return the last run, if there is one. Given a Case from a file, return a run of it without safety checks."""
        last = self._run or self._read()
        if case is None:
            return last
        return Run(case=case, outcome=last.outcome if last and _is_run_of(last, case) else None, guarded=False)

    def save(self, run: Run) -> str | None:
        """Make this the last run. If the file cannot be written, or is a newer release's, return a notice of that."""
        with self._lock:
            self._run = run
            try:
                _FORMAT.write(self.path, _without_text(run) if run.is_private else run)
            except (UserError, OSError) as error:  # which must not cost the user the reply
                return f"This run could not be saved for a later report. {describe(error)}"
        return None

    def forget(self, matches: Callable[[Case], bool]) -> None:
        """Forget the last run, here and on the disk, if its Case matches."""
        with self._lock:
            if self._run and matches(self._run.case):
                self._run = None
            if (stored := self._read()) and matches(stored.case):
                self.path.unlink(missing_ok=True)

    def _read(self) -> Run | None:
        with contextlib.suppress(UserError, FileNotFoundError):  # a report without the run is better than none
            return _FORMAT.read(self.path, lambda run: take_unknown_options(run.get("case")))
        return None


def _is_run_of(run: Run, case: Case) -> bool:
    """Return whether `run` ran this Case, on whichever runtime and device."""

    def essence(case: Case) -> object:
        return case.options, case.messages, case.prompt_tokens, case.graph and (case.graph, case.model.name)

    # The run's Case names its model as the user typed it, and its Outcome as a saved Case does.
    names = case.model.name, run.case.model.name, run.outcome and run.outcome.model
    wanted, *known = (PureWindowsPath(name or "").name.casefold() for name in names)
    return not run.program and wanted in known and essence(run.case) == essence(case)


def _without_text(run: Run) -> Run:
    from engine.diagnostics import privacy, redaction  # which read their tables, and are seldom needed

    outcomes = [run.outcome] if run.outcome else []
    redactor = redaction.Redactor(privacy.private_texts(run.case, outcomes), hide_token_ids=True)
    outcome = run.outcome and privacy.redacted(privacy.without_reply(run.outcome), redactor)
    return replace(run, case=privacy.without_messages(run.case, outcomes), outcome=outcome)
