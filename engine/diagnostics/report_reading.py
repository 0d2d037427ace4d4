"""Read a report safely, since it may come from a stranger. Each member is read only up to a limit."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UserError
from engine.base.files import JSON_LIMIT_BYTES, read_limited
from engine.base.units import format_bytes
from engine.case import Finding, take_unknown_options
from engine.diagnostics.report import REPORT_FORMAT, Report

REPORT_LIMIT_BYTES = 64 * 2**20
_MOST_SHOWN = 500  # the most version rows, findings or matrix cells that a report may have
_MEMBER = "report.json"


@contextlib.contextmanager
def open_zip(stream: BinaryIO, name: object) -> Iterator[zipfile.ZipFile]:
    """Open a report's zip. Whatever is wrong with it, now or while a member is read, raises a UserError."""
    if stream.seek(0, io.SEEK_END) > REPORT_LIMIT_BYTES:
        limit = format_bytes(REPORT_LIMIT_BYTES)
        raise UserError(f"{name} is larger than the limit of {limit} for a report. Ask for one without a minidump.")
    try:
        with zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise UserError(
            f"{name} is a zip that is damaged, incomplete or encrypted ({error}). Ask for a fresh copy."
        ) from error


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, limit_bytes: int, name: object) -> bytes:
    # zipfile expands a whole block of the other methods at once, so the size limit could not stop a zip bomb.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotImplementedError("an unusual compression method")
    with archive.open(member) as stream:
        return read_limited(stream, limit_bytes, name)  # type: ignore[arg-type]


def read_report_zip(stream: BinaryIO, name: object) -> tuple[Report, list[str]]:
    """Return the report in a zip, and the options of its Case that this release does not know and has dropped."""
    with open_zip(stream, name) as archive:
        # Unpacking a report and zipping it again puts it into a folder.
        members = [info for info in archive.infolist() if info.filename.rpartition("/")[2] == _MEMBER]
        if not members:
            raise UserError(
                f"{name} has no {_MEMBER}, so it is not a DML Chat report. Ask for the whole zip, or unpack this one "
                "if it holds logs."
            )
        data = read_member(archive, members[0], JSON_LIMIT_BYTES, f"{_MEMBER} in {name}")
    return _parse(data, f"{_MEMBER} in {name}")


def read_report_json(path: Path) -> tuple[Report, list[str]]:
    """Do as `read_report_zip` for an unpacked report.json."""
    with path.open("rb") as stream:
        return _parse(read_limited(stream, JSON_LIMIT_BYTES, path), path)


def _parse(data: bytes, name: object) -> tuple[Report, list[str]]:
    unknown: list[str] = []
    report = REPORT_FORMAT.parse(data, name, lambda found: unknown.extend(take_unknown_options(found.get("case"))))
    if max(len(report.findings), len(report.versions), len(report.matrix)) > _MOST_SHOWN:
        raise UserError(f"{name} lists more than {_MOST_SHOWN} findings, versions or cells. Ask for a fresh report.")
    return replace(report, findings=[_with_our_link(finding) for finding in report.findings]), unknown


def _with_our_link(finding: Finding) -> Finding:
    """Remove a received finding's actions, and its link unless that is one of our own known issues' links."""
    ours = {issue.link for issue in known_issues.issues()}
    return replace(finding, link=finding.link if finding.link in ours else "", actions=[])
