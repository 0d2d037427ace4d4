"""Gather the contents of a bug report: run the Case again with debug capture on, and collect the computer's facts.

report_files.py redacts the result and turns it into files.
"""

import asyncio
import contextlib
import datetime
import tempfile
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from engine.base import paths
from engine.base.app_log import read_app_log
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.formats import JsonFormat
from engine.case import Case, Finding, Outcome
from engine.diagnostics import debug_layer, versions
from engine.diagnostics.grid import Cell, grid_for
from engine.diagnostics.lab_notes import LabNotes, notes_for
from engine.diagnostics.last_run import Run
from engine.diagnostics.machine_query import query_machine
from engine.diagnostics.pinning import pin
from engine.diagnostics.privacy import without_messages
from engine.diagnostics.records import Program, Row
from engine.diagnostics.repro import script_for
from engine.diagnostics.rerun import run_afresh
from engine.diagnostics.signature import Verdict, verdict
from engine.events import Listener, Progress
from engine.known_issues import first_of_each
from engine.models.folder import open_folder
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import RuntimeStore

REPORT_VERSION = 3  # an earlier report reads as it is
_TOKENS_PAST_THE_FAILURE = 32

Repeat = Literal[Verdict, "not repeated"]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of a bug report, as report.json stores them. `repeat` says how `rerun` compares with `original`."""

    version: int = REPORT_VERSION
    created: str
    repeat: Repeat
    findings: list[Finding]
    case: Case
    original: Outcome | None
    rerun: Outcome | None
    layer_steps: dict[str, str]  # how to get each debug layer that was not available
    versions: list[Row]
    devices: list[Device]
    genai_config: dict[str, Any] | None
    includes_prompts: bool = True
    matrix: list[Cell] = []  # the results of the lab's latest matrix, if it ran this Case
    app_log: list[str] = []  # the latest lines of the app's own log
    minidump: bytes | None = None
    program: Program | None = None  # if the run was of someone's own program
    notes: LabNotes = LabNotes()  # what the lab found out about this failure
    script: str | None = None  # repeats the failure without DML Chat, on filler text
    private_script: str | None = None  # the same with the prompt; a report's file never has this field

    @property
    def failure(self) -> Outcome | None:
        """The run that tells most about the failure, or None if neither failed."""
        runs = (self.rerun, self.original) if self.repeat == "reproduced" else (self.original, self.rerun)
        failed = [outcome for outcome in runs if outcome and outcome.status != "ok"]
        return next((outcome for outcome in failed if not outcome.blocked), failed[0] if failed else None)


REPORT_FORMAT = JsonFormat(Report, REPORT_VERSION)


def risk_of_repeating(run: Run | None) -> str | None:
    """Return a warning that the user must accept before this run is repeated, or None if repeating it is safe.

    A run that hung the GPU is risky because Windows itself crashes after five GPU resets in a minute.
    """
    outcome = run.outcome if run and not run.program else None  # a program is never run again
    if not outcome or not outcome.device:
        return None
    if provider_of(outcome.device).is_gpu and (outcome.status == "hang" or outcome.device_lost):
        return "That run hung the GPU. Running it again may freeze the screen for a while."
    if outcome.blocked and any(finding.id == "out-of-memory" for finding in outcome.findings):
        return "That model does not fit into memory. Running it may make the computer unresponsive."
    return None


async def gather_report(
    run: Run, library: Library, devices: DeviceList, listener: Listener, *, repeat: bool, minidump: bool
) -> Report:
    """Build the unredacted report of a run. With `repeat`, the run is repeated with capture on in a new worker."""
    listener(Progress("Gathering versions"))
    runtime = RuntimeStore(paths.runtimes()).find(run.case.runtime)
    with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as scratch:
        dump = Path(scratch, "crash.dmp")
        async with asyncio.TaskGroup() as group:
            installation = group.create_task(off_loop(versions.installation_rows, runtime))
            querying = group.create_task(query_machine(devices.devices, runtime))
            pinning = group.create_task(pin(run.case, library, devices))
            rerun = None
            if repeat:
                rerun = await run_afresh(
                    bounded(run.case, run.outcome),
                    library,
                    devices,
                    listener,
                    safety_checks=run.guarded and not _cannot_load(run),
                    capture=True,
                    minidump=dump if minidump else None,
                )
            listener(Progress("Gathering versions"))
        dump_bytes = dump.read_bytes() if dump.exists() and rerun and rerun.crash else None
    case = pinning.result() if pinning.result().model.files else await pin(run.case, library, devices)
    outcomes = [outcome for outcome in (rerun, run.outcome) if outcome]
    model_rows, config = await off_loop(_describe_model, case, outcomes, library, devices)
    libraries = next((outcome.libraries for outcome in outcomes if outcome.libraries), {})
    rows = installation.result() + versions.worker_rows(devices.devices, querying.result(), libraries) + model_rows
    findings = [*(found for outcome in outcomes for found in outcome.findings), *versions.findings_of(rows)]
    report = Report(
        created=_now(),
        repeat=_compare(run.outcome, rerun),
        findings=first_of_each(findings),
        case=case,
        original=run.outcome,
        rerun=rerun,
        layer_steps=debug_layer.steps(rerun.layers if rerun else []),
        versions=rows,
        devices=devices.devices,
        genai_config=config,
        matrix=await off_loop(grid_for, paths.home(), case),
        app_log=await off_loop(read_app_log),
        minidump=dump_bytes,
    )
    if (failure := report.failure) is None:
        return report
    notes = await off_loop(notes_for, paths.home(), run, failure)
    report = replace(report, notes=notes, script=notes.script)
    if notes.script or failure.backend == "direct" or failure.blocked:
        return report
    with contextlib.suppress(UserError, OSError):  # a model that cannot be read is still worth its report
        whole = replace(
            bounded(case, failure), backend="genai", device=failure.device.id if failure.device else case.device
        )
        public, private = [
            await script_for(each, failure, library, devices, runtime.packages, safety_checks=run.guarded)
            for each in (whole if case.graph else without_messages(whole, outcomes), whole)
        ]
        report = replace(report, script=public, private_script=private)
    return report


def report_of_program(run: Run, devices: DeviceList, minidump: bytes | None = None) -> Report:
    """Build the unredacted report of a run of someone's own program, from what was seen of it. Nothing is run."""
    assert run.program and run.outcome
    config, notes = None, notes_for(paths.home(), run, run.outcome)
    if run.case.model.name and not run.case.graph:
        with contextlib.suppress(UserError, OSError):
            config = open_folder(Path(run.case.model.name)).raw_config()
    return Report(
        created=_now(),
        repeat="not repeated",
        findings=run.outcome.findings,
        case=run.case,
        original=run.outcome,
        rerun=None,
        layer_steps=debug_layer.steps(run.outcome.layers),
        versions=run.program.versions,
        devices=devices.devices,
        genai_config=config,
        minidump=minidump,
        program=replace(run.program, versions=[], script=None),
        notes=notes,
        script=run.program.script,
    )


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _cannot_load(run: Run) -> bool:
    """Return whether the check refused the run's model for a problem that the user cannot override.

    Such a run is repeated without safety checks. They would only stop it again, and a report needs the runtime's error.
    """
    return bool(run.outcome and run.outcome.blocked and not run.outcome.can_be_forced)


def bounded(case: Case, original: Outcome | None) -> Case:
    """Return the Case with its reply limited to a little more than the `original` run wrote, if that was cut short.

    A reply that was stopped or that failed might otherwise run on to the end of the context when it is repeated.
    """
    options = case.options
    if case.graph or original is None or (original.status == "ok" and original.finish_reason != "stopped"):
        return case
    most = original.output_tokens + _TOKENS_PAST_THE_FAILURE
    return replace(case, options=replace(options, max_tokens=min(most, options.max_tokens or most)))


def _compare(original: Outcome | None, rerun: Outcome | None) -> Repeat:
    if rerun is None or (rerun.status == "error" and rerun.device is None):  # refused before it ran
        return "not repeated"
    return verdict(original, rerun)


def _describe_model(
    case: Case, outcomes: list[Outcome], library: Library, devices: DeviceList
) -> tuple[list[Row], dict[str, Any] | None]:
    if case.graph:
        return versions.graph_rows(Path(case.model.name)), None
    provider = devices.layout_of(next((outcome.device for outcome in outcomes if outcome.device), None))
    rows, config = [], None
    with contextlib.suppress(UserError, OSError):  # the rows, or the rerun's error, say what is wrong
        model = library.find(case.model.name)
        rows = versions.model_rows(model, provider, case.adapter)
        config = open_folder(model.path_for(provider)).raw_config()
    return rows, config
