"""Open a Case or a report safely, since it may come from a stranger.

A zip is never unpacked to disk: one member is read, up to a size limit, and checked against its type. The runtime,
model and adapter that the file names are vetted here or in engine.lab.locate before anything uses them.
"""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UsageError, UserError
from engine.base.files import JSON_LIMIT_BYTES, read_json, read_limited
from engine.base.formats import Document
from engine.base.units import format_bytes
from engine.case import Case, Finding, Outcome, read_case, take_unknown_options
from engine.diagnostics.report import REPORT_FORMAT, Report
from engine.prompt.options import validate
from engine.runtimes.releases import parse_release
from engine.runtimes.store import OWN_NAME

REPORT_LIMIT_BYTES = 64 * 2**20
MOST_MESSAGES = 10_000
_MOST_SHOWN = 500  # the most version rows, findings or matrix cells that a report may have
_MEMBER = "report.json"


@dataclass(frozen=True)
class Subject:
    """The Case that the lab is investigating, with the report that it came from, if any."""

    name: str
    case: Case
    expected: Outcome | None = None  # how the Case ended when it was reported, if that is known
    report: Report | None = None
    unknown_options: tuple[str, ...] = ()  # options from a newer DML Chat, which were dropped from `case`


def open_subject(path: Path) -> Subject:
    """Read a Case's JSON file, a report's zip or its report.json. Raise a UserError if it is damaged or too large."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a Case (.json) or a report (.zip).")
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK" or path.suffix.lower() == ".zip"
    unknown: list[str] = []

    def take_unknown(report: Document) -> None:
        unknown.extend(take_unknown_options(report.get("case")))

    if is_zip:
        report = REPORT_FORMAT.parse(_report_in_zip(path), f"{_MEMBER} in {path}", take_unknown)
    elif "case" in read_json(path, dict[str, Any]):
        report = REPORT_FORMAT.read(path, take_unknown)
    else:
        return Subject(path.name, _vetted(read_case(path), path))
    outcomes = [
        outcome
        for outcome in (report.original, report.rerun)
        if outcome and outcome.runtime in (None, report.case.runtime)
    ]
    failures = (outcome for outcome in outcomes if outcome.status != "ok" and not outcome.blocked)
    expected = next(failures, outcomes[-1] if outcomes else None)
    if max(len(report.findings), len(report.versions), len(report.matrix)) > _MOST_SHOWN:
        raise UserError(f"{path} lists more than {_MOST_SHOWN} findings, versions or cells. Ask for a fresh report.")
    report = replace(report, findings=[_with_our_link(finding) for finding in report.findings])
    return Subject(path.name, as_it_ran(_vetted(report.case, path), report.original), expected, report, tuple(unknown))


def as_it_ran(case: Case, outcome: Outcome | None) -> Case:
    """Return the Case without the old messages that chat left out of this run to fit the context.

    The lab never trims a conversation, so with those messages it would overflow the context and fail in another way.
    """
    turns = [index for index, message in enumerate(case.messages) if message.role != "system"]
    gone = set(turns[: max(0, outcome.left_out)] if outcome else [])
    return replace(case, messages=[message for index, message in enumerate(case.messages) if index not in gone])


def _report_in_zip(path: Path) -> bytes:
    if path.stat().st_size > REPORT_LIMIT_BYTES:
        limit = format_bytes(REPORT_LIMIT_BYTES)
        raise UserError(f"{path} is larger than the limit of {limit} for a report. Ask for one without a minidump.")
    try:
        with zipfile.ZipFile(path) as archive:
            # Unpacking a report and zipping it again puts it into a folder.
            members = [info for info in archive.infolist() if info.filename.rpartition("/")[2] == _MEMBER]
            if not members:
                raise UserError(f"{path} has no {_MEMBER}, so it is not a DML Chat report. Ask for the whole zip.")
            # zipfile expands a whole block of the other methods at once, so the size limit could not stop a zip bomb.
            if members[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise NotImplementedError("an unusual compression method")
            with archive.open(members[0]) as member:
                data = read_limited(member, JSON_LIMIT_BYTES, f"{_MEMBER} in {path}")  # type: ignore[arg-type]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise UserError(f"{path} is damaged, incomplete or encrypted ({error}). Ask for a fresh copy.") from error
    return data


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


def _with_our_link(finding: Finding) -> Finding:
    """Remove a received finding's actions, and its link unless that is one of our own known issues' links."""
    ours = {issue.link for issue in known_issues.issues()}
    return replace(finding, link=finding.link if finding.link in ours else "", actions=[])
