"""Run a Case or a report again, and say whether its failure comes back."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError
from engine.case import Case, Outcome
from engine.diagnostics import versions
from engine.diagnostics.last_run import Run
from engine.diagnostics.machine_query import query_machine
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.signature import Verdict, verdict
from engine.diagnostics.versions import Row
from engine.events import Progress
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError

_MOST_TELLING: tuple[Verdict, ...] = ("reproduced", "different failure", "failed", "not reproduced", "succeeded")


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
        runs.setdefault(found := verdict(expected, outcome), outcome)
        tally[found] += 1
    best = min(runs, key=_MOST_TELLING.index)
    await off_loop(job.remember, Run(case=case, outcome=runs[best], guarded=False))
    return Replay(best, runs[best], dict(tally))


async def differences(job: Job, theirs: list[Row], case: Case, outcome: Outcome | None) -> list[Difference]:
    """Compare a report's version matrix, `theirs`, with this computer's, row by row.

    `outcome` is that of running `case` here. Without one, this computer's rows describe the app's own runtime.
    """
    job.report(Progress("Gathering versions"))
    runtime = job.runtimes.get(case.runtime) if outcome else None
    rows, machine = await asyncio.gather(
        in_thread(lambda _: versions.installation_rows(runtime)), query_machine(job.devices.devices, runtime)
    )
    rows += versions.worker_rows(job.devices.devices, machine, outcome.libraries if outcome else {})
    if outcome and outcome.device:
        model = (await job.library_for(case.model.name)).find(case.model.name)
        provider = job.devices.layout_of(outcome.device)
        rows += await in_thread(lambda _: versions.model_rows(model, provider, case.adapter))
    redactor = Redactor()  # the report's rows were redacted, so ours must be too or they would always differ
    there = {(row.section, row.name): row.value for row in theirs}
    here = {(row.section, row.name): redactor.text(row.value) for row in rows}
    sections = [*dict.fromkeys(section for section, _ in there | here)]
    known_here = {section for section, _ in here}
    return [
        Difference(
            *key, there.get(key), here.get(key), key[0] in known_here and _differ(key, there.get(key), here.get(key))
        )
        for key in sorted(there | here, key=lambda key: sections.index(key[0]))
    ]


def _differ(key: tuple[str, str], theirs: str | None, ours: str | None) -> bool:
    if theirs is None or ours is None:
        return True
    return versions.comparable_value(*key, theirs) != versions.comparable_value(*key, ours)
