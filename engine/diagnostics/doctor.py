"""The `doctor` command's checks: inspect the installation, and run the self-test model on every device."""

import asyncio
import contextlib
from typing import Literal

import msgspec

from engine import known_issues
from engine.base import markdown
from engine.base.background import off_loop
from engine.case import Finding, Outcome
from engine.diagnostics import versions
from engine.diagnostics.machine_query import query_machine
from engine.diagnostics.records import Row
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.rerun import run_afresh
from engine.diagnostics.self_test import SelfTestLibrary, self_test_case
from engine.diagnostics.windows_ml import windows_ml_rows
from engine.events import Progress, Reporter
from engine.inference import outcome_text
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device


class SelfTest(msgspec.Struct, frozen=True):
    """The result of running the self-test model on one device. `result` is a sentence for the user."""

    device: str
    name: str
    passed: bool
    result: str
    status: Literal["passed", "failed", "not run"]

    @staticmethod
    def of(device: Device, passed: bool | None, result: str) -> "SelfTest":
        """`passed` is None for a self-test that was not run."""
        status: Literal["passed", "failed", "not run"] = (
            "not run" if passed is None else "passed" if passed else "failed"
        )
        return SelfTest(device.id, device.label, bool(passed), result, status)


class Checkup(msgspec.Struct, frozen=True):
    """All that `check_up` found: the problems, the version matrix, and each device's self-test."""

    findings: list[Finding]
    versions: list[Row]
    self_tests: list[SelfTest]

    def as_markdown(self) -> str:
        """Return the check-up for a bug thread, with the user's and the computer's names removed."""
        rows: list[tuple[str, str, str, str]]
        rows = [(row.section, row.name, f"{row.value} {row.reason}", row.verdict) for row in self.versions]
        rows += [("Self-test", test.name, test.result, test.status) for test in self.self_tests]
        cells = [
            [section, markdown.table_cell(name), markdown.table_cell(value), verdict]
            for section, name, value, verdict in rows
        ]
        titles = "".join(
            f"- **{finding.title}**: {markdown.code_span(finding.evidence)}\n" for finding in self.findings
        )
        return Redactor().text(
            f"{titles}\n{markdown.markdown_table(['Section', 'Name', 'Value', 'Verdict'], cells)}\n".lstrip()
        )


def overview(devices: DeviceList) -> Checkup:
    """Return what can be told of the installation without running anything. This waits for the disk."""
    rows = versions.installation_rows() + versions.gpu_rows(devices.devices)
    return Checkup(versions.findings_of(rows), rows, [])


async def check_up(devices: DeviceList, report: Reporter) -> Checkup:
    """Gather the version matrix and run the self-test on each device. The CPU goes first, as the reference."""
    report(Progress("Checking the installation"))
    rows, machine = await asyncio.gather(off_loop(versions.installation_rows), query_machine(devices.devices))
    outcomes: dict[Device, Outcome] = {}
    with contextlib.closing(await off_loop(SelfTestLibrary)) as library:
        for device in sorted(devices.usable(), key=lambda d: (d.is_gpu, d.is_alternative)):
            if device.is_alternative and all(o.status == "ok" for d, o in outcomes.items() if d.luid == device.luid):
                continue  # a GPU's second provider matters only if its first fails
            report(Progress(f"Running the self-test on {device.label}"))
            outcomes[device] = await run_afresh(self_test_case(device.key), library, devices, lambda _: None)
    libraries = {path: version for outcome in outcomes.values() for path, version in outcome.libraries.items()}
    rows += versions.worker_rows(devices.devices, machine, libraries) + await windows_ml_rows(devices.devices)
    return assessed(rows, outcomes, {})


def assessed(rows: list[Row], outcomes: dict[Device, Outcome], not_run: dict[Device, str]) -> Checkup:
    """Judge the self-tests against the first, which is the CPU's. `not_run` says why the other devices had none."""
    findings, tests = versions.findings_of(rows), []
    for device, outcome in outcomes.items():
        result, found = _assess(device, outcome, next(iter(outcomes.values())))
        tests.append(SelfTest.of(device, not found, result))
        findings += found
    tests += [SelfTest.of(device, None, f"Not run: {reason}") for device, reason in not_run.items()]
    return Checkup(known_issues.first_of_each(findings), rows, tests)


def _assess(device: Device, outcome: Outcome, reference: Outcome) -> tuple[str, list[Finding]]:
    """Return a sentence about one device's self-test, and its findings. There are none if it passed."""
    if outcome.status != "ok":
        reason = outcome.exit if outcome.status == "crash" else outcome.error or outcome.exit
        detail = f"{outcome_text.outcome_headline(outcome)}: {reason}"
        unknown = Finding(
            "unknown", f"The self-test fails on {device.label}, for an unknown reason", detail, "Send a report."
        )
        return detail, outcome.findings or [unknown]
    if outcome is reference:
        return "It ran, and is the reference.", []
    if reference.status != "ok":
        return "It ran, but the CPU gave nothing to compare with.", []
    if outcome.text != reference.text:
        detail = f"{device.label} wrote {outcome.text!r} where the CPU wrote {reference.text!r}."
        return detail, known_issues.match("", {"wrong-result": detail})
    return f"The same {outcome.output_tokens} tokens as the CPU." if outcome.text else "The same result as the CPU.", []
