"""Turn what a user gives `explain` into text: a log in any encoding, a minidump, or one of our reports."""

import io
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import BinaryIO

from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UserError
from engine.base.files import read_limited
from engine.case import Finding
from engine.diagnostics import dumps, versions
from engine.diagnostics.explain import LOG_LIMIT_BYTES, Explanation
from engine.diagnostics.faults import loaded_release_facts
from engine.diagnostics.report_reading import REPORT_LIMIT_BYTES, read_report_zip
from engine.inference import outcome_text
from engine.worker.machine import RELEVANT

_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_NO_EXCEPTION = Finding(
    "dump-without-exception",
    "This minidump holds no exception",
    "It was taken of a program that was running or hung, so it does not say what failed.",
    "Run the program with 'dmlchat capture --minidump', which writes a dump at the moment of a crash.",
    level="warning",
)


@dataclass(frozen=True)
class Reading:
    """A text to explain, with what its file says besides."""

    text: str
    findings: list[Finding] = field(default_factory=list)  # which come before those of the text
    later_findings: list[Finding] = field(default_factory=list)
    libraries: dict[str, str | None] = field(default_factory=dict)

    def completed(self, explanation: Explanation) -> Explanation:
        """Add what the file says besides to the explanation of its text."""
        findings = [*self.findings, *explanation.findings, *self.later_findings]
        return replace(explanation, libraries=self.libraries).with_findings(findings)


def read_input(stream: BinaryIO, name: object) -> Reading:
    """Read a file for `explain`, or raise a UserError if it is of no kind that can be explained."""
    whole = stream if stream.seekable() else io.BytesIO(read_limited(stream, REPORT_LIMIT_BYTES, name))
    start, head = whole.tell(), whole.read(8)
    whole.seek(start)
    if head.startswith(dumps.SIGNATURE):
        return _of_dump(dumps.read_dump(whole, name))
    if head.startswith(b"PK\x03\x04"):
        return _of_report(whole, name)
    if head.startswith(b"ElfFile"):
        raise UserError(f"{name} is a whole event log. Open it in Event Viewer, copy the entry as text, and give that.")
    if str(name).lower().endswith(".onnx"):
        raise UserError(f'{name} is a model, and not a log. To test it on a device, run: dmlchat probe "{name}"')
    return Reading(read_log(whole, name))


def read_log(stream: BinaryIO, name: object) -> str:
    """Read a log in any encoding. `name` is what error messages call it.

    The runtime's messages and codes are ASCII, so dropping NULs and undecodable bytes is enough to read UTF-16, any
    code page, and the mixture of them that the runtime writes.
    """
    data = read_limited(stream, LOG_LIMIT_BYTES, name)
    sample = data[: 2**16]
    is_wide = sample[:2] in (b"\xff\xfe", b"\xfe\xff") or len(set(sample[::2])) < 8 or len(set(sample[1::2])) < 8
    if not is_wide and len(set(sample) & set(_CONTROLS)) > 7:
        raise UserError(f"{name} is neither text, a minidump nor a report, so it was not understood. Give a log.")
    return data.replace(b"\0", b"").decode("utf-8-sig", "ignore")


def _of_dump(dump: dumps.Dump) -> Reading:
    libraries = {path: version for path, version in dump.modules.items() if RELEVANT.search(path)}
    lines = [f"Faulting application path: {next(iter(dump.modules), 'unknown')}"]
    if dump.code is not None:
        version = dump.modules.get(dump.module or "")
        lines += [
            f"Faulting module name: {PureWindowsPath(dump.module or 'unknown').name}"
            + (f", version: {version}" if version else ""),
            f"Exception code: 0x{dump.code:08X}",
            f"Fault offset: 0x{dump.offset:X}",
        ]
    lines += [f"Loaded: {path}, {version or 'no version'}" for path, version in libraries.items()]
    first = [_NO_EXCEPTION]
    if dump.code is not None:  # only a finding that rests on the loaded release has evidence; the text gives the others
        found = known_issues.match(f"0x{dump.code:08X}", loaded_release_facts(libraries))
        first = [finding for finding in found if finding.evidence]
    return Reading("\n".join(lines), first, versions.findings_of(versions.program_library_rows(libraries)), libraries)


def _of_report(stream: BinaryIO, name: object) -> Reading:
    report = read_report_zip(stream, name)[0]
    lines, libraries = list[str](), dict[str, str | None]()
    for outcome in filter(None, (report.rerun, report.original)):
        libraries = libraries or outcome.libraries
        if outcome.status != "ok":
            lines += [f"{fact}: {value}" for fact, value in outcome_text.outcome_facts(outcome).items()]
            lines += [line.text for line in outcome.log if line.severity == "error"][-50:]
    lines += [f"{row.name} {row.value}" for row in report.versions if row.section == versions.PACKAGES_SECTION]
    return Reading("\n".join(lines)[:LOG_LIMIT_BYTES], report.findings, libraries=libraries)
