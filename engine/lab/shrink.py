"""Reduce a Case's messages and options for as long as it fails in the same way."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import asdict, replace

from engine.base.background import off_loop
from engine.base.destinations import save_json
from engine.base.errors import UserError
from engine.case import Case, Message, Options, Outcome
from engine.diagnostics.lab_notes import LabNotes
from engine.diagnostics.last_run import Run
from engine.diagnostics.pinning import pin
from engine.diagnostics.report import bounded
from engine.diagnostics.signature import Signature, signature_of
from engine.events import Progress
from engine.graphs.feeds import spelled
from engine.lab.job import Job
from engine.lab.repro import free_script_path, write_repro
from engine.lab.resets import TooManyResetsError
from engine.lab.search import first_true, minimise

MOST_RUNS = 150
_FIRST_RUNS = 3  # which tell whether the failure wavers
_RUNS_IF_IT_WAVERS = 5
_SHORTEST = [Message("user", "Hi")]
_PLAIN = Options(seed=0)


@dataclass
class Shrunk:
    """The smallest failing Case that was found, its Outcome, and the standalone script that repeats it."""

    case: Case
    outcome: Outcome
    notices: list[str] = field(default_factory=list)
    script: Path | None = None

    @property
    def options_that_matter(self) -> dict[str, object]:
        """The options, and any adapter, that the Case still sets after shrinking tried to reset each one."""
        changed = {name: value for name, value in asdict(self.case.options).items() if value != getattr(_PLAIN, name)}
        return changed | ({"adapter": self.case.adapter} if self.case.adapter else {})

    def sentences(self) -> list[str]:
        """Return the conclusions as sentences for the user."""
        options = ", ".join(f"{name} = {value}" for name, value in self.options_that_matter.items())
        return [
            f"It still fails with {size_of(self.case)} ({signature_of(self.outcome)}).",
            f"The options that matter: {options}." if options else "No option matters.",
            *self.notices,
        ]


class _OutOfRunsError(Exception):
    pass


class Shrinker:
    """Simplifies a failing Case step by step, and keeps each step after which it still fails in the same way."""

    def __init__(self, job: Job, times: int = 1, on_smaller: Callable[[Case], None] = lambda _: None) -> None:
        """Each candidate gets up to `times` runs to fail, or more once the failure has been seen to waver.

        `on_smaller` is called with each candidate that is kept.
        """
        self._job, self._times, self._on_smaller = job, times, on_smaller
        self._target = Signature("ok")
        self._best: Shrunk
        self._refuted: list[Case] = []
        self._wavers = False

    async def run(self, case: Case, out: Path) -> Shrunk:
        """Shrink the Case, write the result to `out`, and beside that a standalone script if it fails on GenAI."""
        shrunk, job = await self._shrink(case), self._job
        shrunk.case = await pin(shrunk.case, await job.library_for(case.model.name), job.devices)
        await off_loop(save_json, out, shrunk.case)
        names = ", ".join(shrunk.options_that_matter) or "none"
        notes = LabNotes(shrink=[f"It still fails with {size_of(shrunk.case)}.", f"The options that matter: {names}."])
        await job.conclude(Run(case=shrunk.case, outcome=shrunk.outcome, guarded=False), notes)
        if shrunk.outcome.backend == "direct":
            shrunk.notices.append("It fails only on the direct backend, which is part of DML Chat. Report it to us.")
            return shrunk
        shrunk.script = free_script_path(out.absolute().parent)
        shrunk.notices.append(await write_repro(job, shrunk.case, shrunk.outcome, shrunk.script))
        return shrunk

    async def _shrink(self, case: Case) -> Shrunk:
        if case.graph:
            raise UserError("This Case runs a bare ONNX file, which has no messages to shrink. Probe it instead.")
        outcome = await self._first_failure(case)
        if outcome.status == "ok":
            raise UserError("The Case does not fail here, so there is nothing to shrink. If it is flaky, repeat it.")
        if outcome.stage == "start":
            raise UserError(f"The Case cannot run here. {outcome.error}")
        self._target, self._best = signature_of(outcome), Shrunk(case, outcome)
        # A candidate that no longer fails would otherwise write until the context is full.
        self._best.case = bounded(case, outcome)
        try:
            before = None
            while before != self._best.case:  # fewer messages can make an option needless, and the reverse
                before = self._best.case
                await self._shrink_messages()
                await self._shrink_options()
            await self._confirm_options()
        except _OutOfRunsError:
            self._best.notices.append(f"It stopped after {MOST_RUNS} runs. Shrink the result again to go on.")
        except TooManyResetsError as error:
            self._best.notices.append(f"It may shrink further. {error}")
        if self._wavers:
            self._best.notices.append(f"The failure wavers, so each step had up to {self._times} runs to show it.")
        return self._best

    async def _first_failure(self, case: Case) -> Outcome:
        """Run the Case a few times, unless it endangers the GPU, and return its commonest failure or else a success."""
        runs: list[Outcome] = []
        while len(runs) < max(_FIRST_RUNS, self._times):
            runs.append(last := await self._job.run(case, Progress("Running the Case")))
            if last.stage == "start" or last.status == "hang" or last.device_lost:
                break
        if len({(signature_of(each), each.stage) for each in runs}) > 1:
            self._note_wavering()
        failures = [each for each in runs if each.status != "ok"] or runs
        return max(failures, key=lambda each: sum(signature_of(each) == signature_of(other) for other in failures))

    def _note_wavering(self) -> None:
        self._wavers, self._times = True, max(self._times, _RUNS_IF_IT_WAVERS)

    async def _confirm_options(self) -> None:
        """Try once more to do without each option that is left, so that none is said to matter after a single run.

        The limit on the reply goes too, if it can.
        """
        lifted = {"max_tokens": None}
        for _ in range(2):
            await self._try(options=replace(self._best.case.options, **lifted))
            before, self._refuted = self._best.case, []
            await self._shrink_options()
            if self._best.case == before:
                break
            self._note_wavering()
        await self._try(options=replace(self._best.case.options, **lifted))

    async def _try(self, **changes: object) -> bool:
        """Apply `changes` to the best Case so far. If it still fails in the same way, keep it and return True."""
        candidate = replace(self._best.case, **changes)
        if candidate == self._best.case:
            return True
        if candidate in self._refuted:
            return False
        for _ in range(self._times):
            if self._job.runs >= MOST_RUNS:
                raise _OutOfRunsError
            outcome = await self._job.run(candidate, Progress(f"Shrinking, from {size_of(self._best.case)}"))
            if signature_of(outcome) == self._target:
                self._best = Shrunk(candidate, outcome)
                self._on_smaller(candidate)
                return True
        self._refuted.append(candidate)
        return False

    async def _shrink_messages(self) -> None:
        case = self._best.case
        is_shorter = (
            not case.messages
            or len(case.messages) > 1
            or case.messages[0].images
            or len(case.messages[0].content) > len("Hi")
        )
        if is_shorter and await self._try(messages=_SHORTEST, prompt_tokens=None):
            return
        if not case.messages:
            await first_true(0, case.prompt_tokens or 1, lambda count: self._try(prompt_tokens=count))
            return
        await minimise(case.messages, lambda messages: self._try(messages=messages))
        for index in range(len(self._best.case.messages)):
            await self._shrink_text(index)

    async def _shrink_text(self, index: int) -> None:
        async def holds(parts: list[str]) -> bool:
            messages = list(self._best.case.messages)
            messages[index] = replace(messages[index], content="".join(parts))
            return await self._try(messages=messages)

        # Where length alone matters, cutting the end gets there in a few runs, and dropping words takes hundreds.
        words = re.findall(r"\s*\S{1,16}|\s+", self._best.case.messages[index].content)
        needed = await first_true(0, len(words), lambda count: holds(words[:count]))
        await minimise(words[:needed], holds)

    async def _shrink_options(self) -> None:
        await self._try(adapter=None)
        await self._try(backend="genai")  # on which a standalone script can repeat it
        for name in reversed(Options.__struct_fields__):
            if name != "max_tokens":
                await self._try(options=replace(self._best.case.options, **{name: getattr(_PLAIN, name)}))


def size_of(case: Case) -> str:
    """Describe the size of a Case's prompt, such as "2 messages of 340 characters"."""
    if case.graph:
        return ", ".join(f"{name} {spelled(shape)}" for name, shape in case.graph.shapes.items()) or "a bare graph"
    if not case.messages:
        return f"{case.prompt_tokens or 0:,} tokens of filler"
    count, characters = len(case.messages), sum(len(message.content) for message in case.messages)
    return f"{count} message{'s' * (count > 1)} of {characters:,} character{'s' * (characters != 1)}"
