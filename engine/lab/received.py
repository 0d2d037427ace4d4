"""Open a Case or a report safely, since it may come from a stranger.

The runtime, model and adapter that the file names are vetted here or in engine.lab.locate before anything uses them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.base.errors import UsageError, UserError
from engine.base.files import read_json
from engine.case import Case, Outcome, read_case
from engine.diagnostics.report import Report
from engine.diagnostics.report_model import holds_model
from engine.diagnostics.report_reading import read_report_json, read_report_zip
from engine.lab.probe import graph_case
from engine.prompt.options import validate
from engine.runtimes.releases import parse_release
from engine.runtimes.store import OWN_NAME

MOST_MESSAGES = 10_000


@dataclass(frozen=True)
class Subject:
    """The Case that the lab is investigating, with the report that it came from, if any."""

    name: str
    case: Case
    expected: Outcome | None = None  # how the Case ended when it was reported, if that is known
    report: Report | None = None
    unknown_options: tuple[str, ...] = ()  # options from a newer DML Chat, which were dropped from `case`
    model_in: Path | None = None  # the zip, if it holds the model


def open_subject(path: Path) -> Subject:
    """Read a Case's JSON file, a report's zip or its report.json, or make the Case that runs an ONNX file."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a Case (.json), a report (.zip) or an ONNX file.")
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK" or path.suffix.lower() == ".zip"
    if path.suffix.lower() == ".onnx":
        return Subject(path.name, graph_case(path))
    if is_zip:
        with path.open("rb") as stream:
            report, unknown = read_report_zip(stream, path)
    elif "case" in read_json(path, dict[str, Any]):
        report, unknown = read_report_json(path)
    else:
        return Subject(path.name, _vetted(read_case(path), path))
    outcomes = [
        outcome
        for outcome in (report.original, report.rerun)
        if outcome and outcome.runtime in (None, report.case.runtime)
    ]
    failures = (outcome for outcome in outcomes if outcome.status != "ok" and not outcome.blocked)
    expected = next(failures, outcomes[-1] if outcomes else None)
    if expected and report.repeat == "reproduced" and report.rerun and report.rerun.crash:
        expected = replace(expected, crash=report.rerun.crash)  # only the run with capture has the faulting module
    case, with_model = as_it_ran(_vetted(report.case, path), report.original), is_zip and holds_model(path)
    return Subject(path.name, case, expected, report, tuple(unknown), path if with_model else None)


def as_it_ran(case: Case, outcome: Outcome | None) -> Case:
    """Return the Case without the old messages that chat left out of this run to fit the context.

    The lab never trims a conversation, so with those messages it would overflow the context and fail in another way.
    """
    turns = [index for index, message in enumerate(case.messages) if message.role != "system"]
    gone = set(turns[: max(0, outcome.left_out)] if outcome else [])
    return replace(case, messages=[message for index, message in enumerate(case.messages) if index not in gone])


def _vetted(case: Case, path: Path) -> Case:
    if len(case.messages) > MOST_MESSAGES:
        raise UserError(f"{path} has {len(case.messages):,} messages; the limit is {MOST_MESSAGES:,}. Shorten it.")
    try:
        validate(case.options)
        if case.runtime not in (None, OWN_NAME):
            # The WinML package variant is accepted on every platform, because locate_case finds a substitute for it.
            parse_release(str(case.runtime).removeprefix("winml-"))
    except UsageError as error:
        raise UserError(f"{path} cannot be run: {error}") from error
    return case
