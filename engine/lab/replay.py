"""Run a Case or a report again, and say whether its failure comes back."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import Case, Outcome
from engine.diagnostics import versions
from engine.diagnostics.lab_notes import LabNotes
from engine.diagnostics.last_run import Run
from engine.diagnostics.machine_query import query_machine
from engine.diagnostics.records import Row
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.signature import Verdict, verdict
from engine.events import Progress
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError
from engine.providers.table import provider_of

_MOST_TELLING: tuple[Verdict, ...] = (
    "reproduced",
    "different failure",
    "failed",
    "not reproduced",
    "cannot be tested here",
    "succeeded",
)
_INCIDENTAL = "DML Chat", "CPU", "RAM", "Emulation", "Runtime", "numpy"


@dataclass(frozen=True)
class Replay:
    """The result of replaying a Case: the most significant verdict of its runs, and how often each one occurred."""

    verdict: Verdict
    outcome: Outcome  # a run with that verdict
    tally: dict[Verdict, int]

    def __str__(self) -> str:
        runs = sum(self.tally.values())
        counts = ", ".join(f"{name} {count}" for name, count in self.tally.items())
        return self.verdict.capitalize() + (f" (of {runs} runs: {counts})" if runs > 1 else "")


class Difference(msgspec.Struct, frozen=True):
    """One row of the version matrix, with its value in a report (`theirs`) and on this computer (`ours`)."""

    section: str
    name: str
    theirs: str | None
    ours: str | None
    differs: bool
    matters: bool = False  # it differs, and is no mere detail, such as a library that only one of the systems has


def why_not_here(job: Job, expected: Outcome | None) -> str | None:
    """Return why this computer cannot repeat a failure, or None if it has that kind of device."""
    device = expected.device if expected and expected.status != "ok" else None
    if device is None or any(each.provider == device.provider for each in job.devices.usable()):
        return None
    return (
        f"Cannot be tested here: it failed on {provider_of(device).title}, which this computer lacks. A run on another "
        "device tells something only if it fails in the same way."
    )


async def replay_case(job: Job, case: Case, expected: Outcome | None, times: int = 1) -> Replay:
    """Run the Case `times` times, and compare each run with the `expected` Outcome.

    The run with the most significant verdict is saved as the latest run, so that a report can be made of it.
    """
    runs: dict[Verdict, Outcome] = {}
    tally: Counter[Verdict] = Counter()
    for done in range(times):
        try:
            outcome = await job.run(case, Progress("Replaying", done, times if times > 1 else 0))
        except TooManyResetsError as error:
            runs = {name: replace(each, notices=[*each.notices, str(error)]) for name, each in runs.items()}
            break
        if outcome.stage == "start" and outcome.status == "error":  # the app refused it, so nothing ran
            raise UserError(outcome.error)
        if (found := verdict(expected, outcome)) != "reproduced" and why_not_here(job, expected):
            found = "cannot be tested here"
        runs.setdefault(found, outcome)
        tally[found] += 1
    best = min(runs, key=_MOST_TELLING.index)
    notes = LabNotes(replay=[f"It failed in this way in {tally[best]} of {tally.total()} runs."])
    await job.conclude(Run(case=case, outcome=runs[best], guarded=False), notes)
    return Replay(best, runs[best], dict(tally))


async def differences(job: Job, theirs: list[Row], case: Case, outcome: Outcome | None) -> list[Difference]:
    """Compare a report's version matrix, `theirs`, with this computer's, row by row.

    `outcome` is that of running `case` here. Without one, this computer's rows describe the app's own runtime.
    """
    job.report(Progress("Gathering versions"))
    runtime = job.runtimes.get(case.runtime) if outcome else None
    rows, machine = await asyncio.gather(
        off_loop(versions.installation_rows, runtime), query_machine(job.devices.devices, runtime)
    )
    rows += versions.worker_rows(job.devices.devices, machine, outcome.libraries if outcome else {})
    if outcome and case.graph:
        rows += await off_loop(versions.graph_rows, Path(case.model.name))
    elif outcome and outcome.device:
        model = (await job.library_for(case.model.name)).find(case.model.name)
        provider = job.devices.layout_of(outcome.device)
        rows += await off_loop(versions.model_rows, model, provider, case.adapter)
    redactor = Redactor()  # the report's rows were redacted, so ours must be too or they would always differ
    there = {(_section_of(row), row.name): row.value for row in theirs}
    suspect = {(_section_of(row), row.name) for row in (*theirs, *rows) if row.verdict == "known bad"}
    here = {(row.section, row.name): redactor.text(row.value) for row in rows}
    sections = [*dict.fromkeys(section for section, _ in there | here)]
    known_here = {section for section, _ in here}
    found = []
    for key in sorted(there | here, key=lambda key: sections.index(key[0])):
        differs = key[0] in known_here and _differ(key, there.get(key), here.get(key))
        is_incidental = key[1] in _INCIDENTAL or (
            key[0] == versions.LIBRARIES_SECTION and not (key in there and key in here)
        )
        found.append(
            Difference(*key, there.get(key), here.get(key), differs, differs and (key in suspect or not is_incidental))
        )
    return found


def _section_of(row: Row) -> str:
    return versions.LIBRARIES_SECTION if row.section == versions.PROGRAM_SECTION else row.section


def _differ(key: tuple[str, str], theirs: str | None, ours: str | None) -> bool:
    if theirs is None or ours is None:
        return True
    return versions.comparable_value(*key, theirs) != versions.comparable_value(*key, ours)
