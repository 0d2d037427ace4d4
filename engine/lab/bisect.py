"""Find the neighbouring runtime releases between which a Case's result changes, and which package is to blame."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

from engine.base.background import in_thread
from engine.base.errors import UsageError, UserError
from engine.case import Case, Outcome, Status
from engine.diagnostics.signature import Signature, signature_of
from engine.events import Progress
from engine.inference.backend_choice import on_named_release
from engine.lab.job import Job, why_untestable
from engine.lab.resets import TooManyResetsError
from engine.lab.search import find_changes
from engine.providers.table import provider_of
from engine.runtimes.install import InstallError, releases_between
from engine.runtimes.releases import Release, parse_release
from engine.runtimes.store import OWN_NAME, own_runtime

Blame = Literal["onnxruntime-genai", "onnxruntime", "unknown"]


class Range(msgspec.Struct, frozen=True):
    """Consecutive releases that give the same result. Those between the `tested` ones are assumed to give it too."""

    first: str
    last: str
    status: Status
    result: str
    tested: list[str]

    @property
    def span(self) -> str:
        return self.first if self.first == self.last else f"{self.first} to {self.last}"


class Change(msgspec.Struct, frozen=True):
    """A change of result between two releases. `before` is the older one, whichever way the search went."""

    before: str
    after: str
    kind: Literal["broke", "fixed", "changed"]
    blame: Blame
    evidence: str

    def __str__(self) -> str:
        package = {"onnxruntime-genai": "GenAI", "onnxruntime": "ONNX Runtime"}.get(self.blame)
        event = {"broke": "It broke", "fixed": "It was fixed", "changed": "The result changed"}[self.kind]
        blame = package and f"{package} {'is to blame' if self.kind == 'broke' else 'made the change'}."
        return " ".join(filter(None, (f"{event} between {self.before} and {self.after}.", blame, self.evidence)))


class Bisection(msgspec.Struct, kw_only=True):
    """The result of a bisect: the ranges of releases that behave alike, and the changes between them."""

    last_same: str | None = None  # the last release with the same result as the first that could be tested
    first_changed: str | None = None
    skipped: list[str] = []
    skip_reasons: dict[str, str] = {}
    ranges: list[Range] = []
    changes: list[Change] = []
    notices: list[str] = []
    runs: int = 0

    def sentences(self) -> list[str]:
        """Return the conclusions as sentences for the user."""
        unchanged = ["Every release that could be tested gives the same result."] * (len(self.ranges) == 1)
        skipped = [f"Skipped, and not blamed: {', '.join(self.skipped)}."] * bool(self.skipped)
        return [*map(str, self.changes), *unchanged, *skipped, *self.notices]


class Bisector:
    """Runs one Case on a span of runtime releases, installing them as needed, to find where its result changes."""

    def __init__(
        self, job: Job, case: Case, times: int = 1, on_result: Callable[[str, Outcome | str], None] = lambda *_: None
    ) -> None:
        """Each release gets up to `times` runs to fail. `on_result` gets its Outcome, or why it was skipped."""
        self._job, self._case, self._times, self._on_result = job, replace(case, backend="genai"), times, on_result
        self._backend_notice = on_named_release(case.backend)
        self._outcomes: dict[Release, Outcome] = {}
        self._skipped: dict[Release, str] = {}
        self._by_text = False

    async def run(self, first: str, last: str, *, scan: bool = False) -> Bisection:
        """Search the releases from `first` to `last`, in either direction. With `scan`, test every one of them."""
        job, result = self._job, Bisection(notices=[*filter(None, [self._backend_notice])])
        ends = [parse_release(own_runtime().name if name == OWN_NAME else name) for name in (first, last)]
        if ends[0].package_variant != ends[1].package_variant or ends[0].number == ends[1].number:
            raise UsageError(
                f"{first} and {last} are not two releases of one package variant. Choose an older and a newer one."
            )
        if (provider := provider_of(job.devices.resolve(self._case.device))).is_plugin:
            raise UserError(
                f"Only the app's own runtime has {provider.title}, so there is nothing to bisect. Choose the CPU."
            )
        span = await in_thread(lambda report: releases_between(job.runtimes, ends[0], ends[1], report), job.report)
        try:
            await find_changes(len(span), lambda place: self._test(span[place]), scan=scan)
            # Replies are compared only if every run was greedy and succeeded. Rounding alone can change a reply, and
            # such changes would obscure the range of a crash.
            self._by_text = all(o.status == "ok" and not o.search["do_sample"] for o in self._outcomes.values())
            result.ranges = self._ranges(span)
            for earlier, later in itertools.pairwise(result.ranges):
                pair = sorted(map(parse_release, (earlier.last, later.first)), key=lambda release: release.number)
                result.changes.append(await self._change(*pair))
        except TooManyResetsError as error:
            result.ranges = self._ranges(span)
            result.notices.append(f"The search is not finished. {error}")
        finally:
            await self._tidy({name for each in self._ranges(span) for name in (each.first, each.last)})
        result.skip_reasons = {str(release): self._skipped[release] for release in span if release in self._skipped}
        result.skipped, result.runs = list(result.skip_reasons), job.runs
        if not result.ranges:
            raise UserError(f"No release could be tested. For {result.skipped[0]}: {self._skipped[span[0]]}")
        result.last_same = result.ranges[0].last
        result.first_changed = result.ranges[1].first if len(result.ranges) > 1 else None
        return result

    async def _test(self, release: Release) -> Signature | str | None:
        """Return a release's result, running the Case unless that has been done. None means that it was skipped."""
        if release not in self._outcomes and release not in self._skipped:
            try:
                step = Progress(f"Testing {release}")
                outcome = await self._job.run(replace(self._case, runtime=str(release)), step, self._times)
                reason = why_untestable(outcome)
            except InstallError as error:
                reason = str(error)
            if reason:
                self._skipped[release] = reason
            else:
                self._outcomes[release] = outcome
            self._on_result(str(release), reason or outcome)
        return self._result(release) if release in self._outcomes else None

    def _result(self, release: Release) -> Signature | str:
        outcome = self._outcomes[release]
        return f"ok: {outcome.text!r}" if self._by_text and outcome.status == "ok" else signature_of(outcome)

    def _ranges(self, span: list[Release]) -> list[Range]:
        ranges = []
        for result, group in itertools.groupby(filter(self._outcomes.__contains__, span), self._result):
            names = list(map(str, releases := list(group)))
            ranges.append(Range(names[0], names[-1], self._outcomes[releases[0]].status, str(result), names))
        return ranges

    async def _change(self, before: Release, after: Release) -> Change:
        was_ok, is_ok = (self._outcomes[release].status == "ok" for release in (before, after))
        blame, evidence = await self._blame(before, after)
        return Change(
            str(before), str(after), "changed" if was_ok == is_ok else "fixed" if is_ok else "broke", blame, evidence
        )

    async def _blame(self, before: Release, after: Release) -> tuple[Blame, str]:
        """Return whether GenAI or ONNX Runtime caused a change, and the evidence.

        Each GenAI release is run on the other's ONNX Runtime. The older goes first, as it accepts a newer ONNX Runtime.
        """
        old, new = (self._job.runtimes.find(str(release)).onnxruntime for release in (before, after))
        if old is None or new is None:
            return "unknown", f"{before} bundles its ONNX Runtime, so the two cannot be told apart."
        if old == new:
            return "onnxruntime-genai", f"Both ran on ONNX Runtime {old}."
        for genai, other, onnxruntime in (before, after, new), (after, before, old):
            crossed = await self._test(dataclasses.replace(genai, onnxruntime=onnxruntime))
            if crossed == self._result(genai):
                return "onnxruntime-genai", f"With ONNX Runtime held at {onnxruntime}, the two still differ."
            if crossed == self._result(other):
                return "onnxruntime", f"With GenAI held at {genai.version}, ONNX Runtime {old} and {new} still differ."
        return "unknown", "Neither runs in the same way on the other's ONNX Runtime, so they cannot be told apart."

    async def _tidy(self, keep: set[str]) -> None:
        """Remove the releases that this search installed, except those in `keep`. Each takes 100 to 300 MB."""

        def remove(_: object) -> None:
            for name in set(self._job.installed) - keep:
                with contextlib.suppress(UserError, OSError):
                    self._job.runtimes.remove(name)

        await in_thread(remove)
