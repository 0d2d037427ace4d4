"""Search a package's releases for the neighbours between which a result changes. A subclass says what is run."""

import abc
import itertools
from collections.abc import Callable, Hashable
from typing import Literal

import msgspec
from packaging.version import Version

from engine.base.errors import UserError
from engine.case import Outcome, Status
from engine.diagnostics.lab_notes import LabNotes
from engine.diagnostics.last_run import Run
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError
from engine.lab.search import find_changes
from engine.runtimes.install import InstallError

OnResult = Callable[[str, Status | Literal["skipped"], str], None]  # a release, how it did, and that in words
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


class ReleaseSearch(abc.ABC):
    """Tests as few releases as it can, groups them by their results, and keeps a failing run for a report."""

    def __init__(self, job: Job, on_result: OnResult) -> None:
        self._job, self._on_result = job, on_result
        self._outcomes: dict[str, Outcome] = {}
        self._skipped: dict[str, str] = {}
        self._notices: list[str] = []

    async def run(self, first: str, last: str, *, scan: bool = False) -> Bisection:
        """Search the releases from `first` to `last`, in either direction. With `scan`, test every one of them.

        The earliest failing run that follows a good one is kept for a report.
        """
        span, result = await self._span(first, last), Bisection(notices=self._notices)
        try:
            await find_changes(len(span), lambda place: self._test(span[place]), scan=scan)
            self._on_searched()
            result.ranges = self._ranges(span)
            for earlier, later in itertools.pairwise(result.ranges):
                result.changes.append(await self._change(*sorted((earlier.last, later.first), key=self._version)))
        except TooManyResetsError as error:
            result.ranges = self._ranges(span)
            result.notices.append(f"The search is not finished. {error}")
        finally:
            await self._tidy({name for each in self._ranges(span) for name in (each.first, each.last)})
        result.skip_reasons = {release: self._skipped[release] for release in span if release in self._skipped}
        result.skipped, result.runs = list(result.skip_reasons), self._job.runs
        if not result.ranges:
            reason = (
                f"For {result.skipped[0]}: {self._skipped[result.skipped[0]]}" if result.skipped else result.notices[-1]
            )
            raise UserError(f"No release could be tested. {reason}")
        result.last_same = result.ranges[0].last
        result.first_changed = result.ranges[1].first if len(result.ranges) > 1 else None
        await self._conclude(result)
        return result

    @abc.abstractmethod
    async def _span(self, first: str, last: str) -> list[str]:
        """Return the names of the releases from `first` to `last`, both included."""

    @abc.abstractmethod
    async def _try(self, release: str) -> Outcome | str:
        """Return the Outcome on a release, or why it says nothing. An InstallError also skips the release."""

    @abc.abstractmethod
    def _result(self, outcome: Outcome) -> Hashable:
        """Return what is equal for two Outcomes that count as the same. As a string, it is shown to the user."""

    @abc.abstractmethod
    def _requirement(self, release: str) -> tuple[str, str]:
        """Return the package and the version that a release's name means."""

    @abc.abstractmethod
    async def _run_on(self, release: str) -> Run:
        """Return the run on a release that was tested, for a report."""

    async def _blame(self, before: str, after: str) -> tuple[Blame, str]:
        """Return whether GenAI or ONNX Runtime caused a change, and the evidence."""
        return "unknown", ""

    def _on_searched(self) -> None:  # noqa: B027
        """This is called once the releases have been tested, and before they are grouped."""

    async def _tidy(self, keep: set[str]) -> None:  # noqa: B027
        """Remove the releases that this search installed, except those in `keep`."""

    def _version(self, release: str) -> Version:
        return Version(self._requirement(release)[1])

    async def _test(self, release: str) -> Hashable | None:
        """Return a release's result, running it unless that has been done. None means that it was skipped."""
        if release not in self._outcomes and release not in self._skipped:
            try:
                tried = await self._try(release)
            except InstallError as error:
                tried = str(error)
            if isinstance(tried, str):
                self._skipped[release] = tried
                self._on_result(release, "skipped", tried)
            else:
                self._outcomes[release] = tried
                self._on_result(release, tried.status, str(self._result(tried)))
        return self._result(self._outcomes[release]) if release in self._outcomes else None

    def _ranges(self, span: list[str]) -> list[Range]:
        ranges, tested = [], filter(self._outcomes.__contains__, span)
        for result, group in itertools.groupby(tested, lambda release: self._result(self._outcomes[release])):
            names = list(group)
            ranges.append(Range(names[0], names[-1], self._outcomes[names[0]].status, str(result), names))
        return ranges

    async def _change(self, before: str, after: str) -> Change:
        was_ok, is_ok = (self._outcomes[release].status == "ok" for release in (before, after))
        kind: Literal["broke", "fixed", "changed"] = "changed" if was_ok == is_ok else "fixed" if is_ok else "broke"
        return Change(before, after, kind, *await self._blame(before, after))

    async def _conclude(self, result: Bisection) -> None:
        ranges = sorted(result.ranges, key=lambda each: self._version(each.first))
        broke = min(
            (each for each in result.changes if each.kind == "broke"),
            key=lambda c: self._version(c.after),
            default=None,
        )
        failing = [max(each.first, each.last, key=self._version) for each in ranges if each.status != "ok"]
        if not failing:
            return
        lines = [f"{self._requirement(each.first)[0]} {each.span}: {each.status}" for each in ranges]
        bad, good = (
            (" ".join(self._requirement(each)) for each in (broke.after, broke.before)) if broke else (None, None)
        )
        notes = LabNotes(bisect=[*lines, *map(str, result.changes)], first_bad=bad, last_good=good)
        await self._job.conclude(await self._run_on(broke.after if broke else failing[-1]), notes)
