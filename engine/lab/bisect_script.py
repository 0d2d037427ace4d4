"""Bisect the user's own script over the releases of any package, by the script's exit status."""

import os
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path

from msgspec.structs import replace
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from engine.base.background import in_thread, off_loop
from engine.base.errors import UsageError, UserError
from engine.base.files import read_text
from engine.case import Outcome
from engine.diagnostics.last_run import Run
from engine.diagnostics.machine_query import MachineFacts
from engine.diagnostics.program_run import run_of
from engine.diagnostics.signature import Signature, signature_of
from engine.events import Progress
from engine.lab.bisection import OnResult, ReleaseSearch
from engine.lab.job import Job
from engine.programs.watcher import Watcher
from engine.runtimes.install import Uv, install_beside, versions_between

SKIP_STATUS = 125  # as for `git bisect run`
_SCRIPT_LIMIT_BYTES = 2**20


class ScriptBisector(ReleaseSearch):
    """Each release goes into a temporary folder that comes first on PYTHONPATH, so no environment is changed."""

    def __init__(
        self,
        job: Job,
        script: Path,
        package: str,
        *,
        python: Path | None = None,
        times: int = 1,
        timeout_s: float = 600,
        on_result: OnResult = lambda *_: None,
    ) -> None:
        """`python` runs the script, and supplies its other imports. Each release gets up to `times` runs to fail."""
        super().__init__(job, on_result)
        try:
            self._package = str(canonicalize_name(package.strip(), validate=True))
        except InvalidName as error:
            raise UsageError(
                f"'{package[:60]}' is not the name of a package. Write it like onnxruntime-directml."
            ) from error
        self._script = script.absolute()
        self._python = str(python.absolute() if python and python.exists() else python or sys.executable)
        self._times, self._timeout_s = times, timeout_s
        self._runs: dict[str, Run] = {}
        self._source = ""

    async def _span(self, first: str, last: str) -> list[str]:
        try:
            low, high = map(str, sorted(map(Version, (first, last))))
        except InvalidVersion as error:
            raise UsageError(f"{first} and {last} are not both versions. Write them like 0.5.2.") from error
        if Version(low) == Version(high):
            raise UsageError(f"{first} and {last} are the same release. Choose an older and a newer one.")
        self._source = await off_loop(self._read_script)
        root, label = self._job.runtimes.root, f"Looking for the releases of {self._package}"
        between = await in_thread(
            lambda report: versions_between(Uv(root, report, label), self._package, low, high, self._python),
            self._job.report,
        )
        return [low, *between, high][:: 1 if Version(first) == Version(low) else -1]

    async def _try(self, release: str) -> Outcome | str:
        job, label = self._job, f"Installing {self._package} {release}"
        with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as site:
            await in_thread(
                lambda report: install_beside(
                    Uv(job.runtimes.root, report, label), self._package, release, self._python, Path(site)
                ),
                job.report,
            )
            for _ in range(self._times):
                self._runs[release] = run = await self._run_script(release, site)
                assert run.outcome
                if run.outcome.status != "ok":
                    break
        assert run.outcome
        is_skipped = run.outcome.exit and run.outcome.exit.code == SKIP_STATUS
        return f"The script ended with {SKIP_STATUS}." if is_skipped else run.outcome

    async def _run_script(self, release: str, site: str) -> Run:
        job, watcher = self._job, Watcher([self._python, str(self._script)])
        watcher.variables = {"PYTHONPATH": os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))}
        watcher.layers, watcher.timeout_s = False, self._timeout_s
        await job.resets.admit()
        job.report(Progress(f"Testing {release}"))
        watched = await watcher.run()
        if self._package.startswith(("onnxruntime", "ort-")):
            # This release hid the environment's own runtime, so the two must not be reported as a conflict.
            for notes in watched.pythons:
                notes.path = [site]
        run = await run_of(watched, job.library, job.devices, MachineFacts())
        assert run.outcome and run.program
        job.count(job.devices.resolve(run.outcome.device.id if run.outcome.device else "cpu"), run.outcome)
        return replace(run, program=replace(run.program, command=f"python {self._script.name}", script=self._source))

    def _result(self, outcome: Outcome) -> Hashable:
        if outcome.status == "error" and outcome.exit:
            return outcome.exit.name
        signature = signature_of(outcome)
        return Signature(signature.status, "the script", signature.cause, seen_as=signature.seen_as)

    def _requirement(self, release: str) -> tuple[str, str]:
        return self._package, release

    async def _run_on(self, release: str) -> Run:
        return self._runs[release]

    def _read_script(self) -> str:
        if not self._script.is_file():
            raise UserError(f"There is no file {self._script}. Give a Python script.")
        with self._script.open("rb") as stream:
            return read_text(stream, _SCRIPT_LIMIT_BYTES, self._script)
