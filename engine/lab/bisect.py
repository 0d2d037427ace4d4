"""Find the neighbouring runtime releases between which a Case's result changes, and which package is to blame."""

import contextlib
import dataclasses
from collections.abc import Hashable

from msgspec.structs import replace

from engine.base.background import in_thread
from engine.base.errors import UsageError, UserError
from engine.case import Case, Outcome
from engine.diagnostics.last_run import Run
from engine.diagnostics.signature import signature_of
from engine.events import Progress
from engine.inference.backend_choice import on_named_release
from engine.lab.bisection import Blame, OnResult, ReleaseSearch
from engine.lab.job import Job, why_untestable
from engine.providers.table import provider_of
from engine.runtimes.install import releases_between
from engine.runtimes.releases import BARE, for_bare_graph, parse_release
from engine.runtimes.store import OWN_NAME, own_runtime


class Bisector(ReleaseSearch):
    """Runs one Case on a span of runtime releases, installing them as needed."""

    def __init__(self, job: Job, case: Case, times: int = 1, on_result: OnResult = lambda *_: None) -> None:
        """Each release gets up to `times` runs to fail."""
        super().__init__(job, on_result)
        self._case, self._times, self._by_text = replace(case, backend="genai"), times, False
        self._notices += filter(None, [on_named_release(case.backend)])

    async def _span(self, first: str, last: str) -> list[str]:
        job, own = self._job, own_runtime().bare_name if self._case.graph else own_runtime().name
        names = (
            own if name == OWN_NAME else for_bare_graph(name) if self._case.graph else name for name in (first, last)
        )
        ends = list(map(parse_release, names))
        if ends[0].package_variant != ends[1].package_variant or ends[0].number == ends[1].number:
            raise UsageError(
                f"{first} and {last} are not two releases of one package variant. Choose an older and a newer one."
            )
        if ends[0].package_variant == BARE and not self._case.graph:
            raise UsageError(f"{first} is ONNX Runtime alone, which cannot chat. Choose releases of GenAI.")
        if (provider := provider_of(job.devices.resolve(self._case.device))).is_plugin:
            raise UserError(
                f"Other releases run without {provider.title}, so there is nothing to bisect. Choose another device."
            )
        span = await in_thread(lambda report: releases_between(job.runtimes, ends[0], ends[1], report), job.report)
        return list(map(str, span))

    async def _try(self, release: str) -> Outcome | str:
        outcome = await self._job.run(replace(self._case, runtime=release), Progress(f"Testing {release}"), self._times)
        return why_untestable(outcome) or outcome

    def _on_searched(self) -> None:
        # Replies are compared only if every run was greedy and succeeded. Rounding alone can change a reply, and such
        # changes would obscure the range of a crash.
        self._by_text = all(o.status == "ok" and not o.search.get("do_sample", True) for o in self._outcomes.values())

    def _result(self, outcome: Outcome) -> Hashable:
        return f"ok: {outcome.text!r}" if self._by_text and outcome.status == "ok" else signature_of(outcome)

    def _requirement(self, release: str) -> tuple[str, str]:
        return (parsed := parse_release(release)).package, parsed.version

    async def _run_on(self, release: str) -> Run:
        return Run(case=replace(self._case, runtime=release), outcome=self._outcomes[release], guarded=False)

    async def _blame(self, before: str, after: str) -> tuple[Blame, str]:
        """Each GenAI release is run on the other's ONNX Runtime. The older goes first, as it accepts a newer one."""
        if self._case.graph:
            return "onnxruntime", ""
        old, new = (self._job.runtimes.find(release).onnxruntime for release in (before, after))
        if old is None or new is None:
            return "unknown", f"{before} bundles its ONNX Runtime, so the two cannot be told apart."
        if old == new:
            return "onnxruntime-genai", f"Both ran on ONNX Runtime {old}."
        for genai, other, onnxruntime in (before, after, new), (after, before, old):
            crossed = await self._test(str(dataclasses.replace(parse_release(genai), onnxruntime=onnxruntime)))
            if crossed == await self._test(genai):
                return "onnxruntime-genai", f"With ONNX Runtime held at {onnxruntime}, the two still differ."
            if crossed == await self._test(other):
                return (
                    "onnxruntime",
                    f"With GenAI held at {self._version(genai)}, ONNX Runtime {old} and {new} still differ.",
                )
        return "unknown", "Neither runs in the same way on the other's ONNX Runtime, so they cannot be told apart."

    async def _tidy(self, keep: set[str]) -> None:
        def remove(_: object) -> None:
            for name in set(self._job.installed) - keep:  # each takes 100 to 300 MB
                with contextlib.suppress(UserError, OSError):
                    self._job.runtimes.remove(name)

        await in_thread(remove)
