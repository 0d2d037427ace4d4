"""What the full check found, row by row."""

from typing import Literal

import msgspec

from engine.base import markdown
from engine.case import Outcome
from engine.diagnostics.records import Row
from engine.inference import outcome_text

Verdict = Literal["passed", "failed", "not tried"]


class Check(msgspec.Struct, frozen=True):
    section: str  # a device with a backend, or another heading
    name: str
    status: Verdict
    detail: str


class FullCheck(msgspec.Struct, frozen=True):
    """The rows, and the versions that they ran on. The user's and the computer's names are removed already."""

    checks: list[Check]
    versions: list[Row]
    seconds: float

    def count(self, status: Verdict) -> int:
        return sum(check.status == status for check in self.checks)

    @property
    def summary(self) -> str:
        counts = self.count("passed"), self.count("failed"), self.count("not tried"), self.seconds
        return "{} passed, {} failed and {} not tried, in {:.0f} seconds.".format(*counts)

    def as_markdown(self) -> str:
        parts = ["# DML Chat: full check", self.summary]
        for section in dict.fromkeys(check.section for check in self.checks):
            rows = [
                [each.name, each.status.replace("failed", "**failed**"), markdown.table_cell(each.detail)]
                for each in self.checks
                if each.section == section
            ]
            parts += [f"## {markdown.code_span(section)}", markdown.markdown_table(["Check", "Result", "Detail"], rows)]
        rows = [[row.section, markdown.table_cell(row.name), markdown.table_cell(row.value)] for row in self.versions]
        return "\n\n".join([*parts, "## Versions", markdown.markdown_table(["Section", "Name", "Value"], rows)]) + "\n"


class FailedError(Exception):
    """Ends a check as failed. The message is its detail."""


class NotTriedError(Exception):
    """Ends a check as not tried. The message says why."""


class GpuLostError(FailedError):
    """A run hung or lost its GPU, so nothing more may run on that."""


def expect(is_so: object, otherwise: str) -> None:
    if not is_so:
        raise FailedError(otherwise)


def succeeded(outcome: Outcome) -> Outcome:
    """Return the Outcome of a run that went well, and fail the check for any other."""
    if outcome.status == "ok":
        return outcome
    cause = f" Known cause: {outcome.findings[0].title}." if outcome.findings else ""
    reason = " ".join(str(outcome.error or outcome.exit).split())[-300:]
    failure = GpuLostError if outcome.device_lost or outcome.status == "hang" else FailedError
    raise failure(f"{outcome_text.outcome_headline(outcome)}: {reason}{cause}")
