"""Run Cases for the lab's tools. Each run gets a new worker, so chat's worker is never disturbed."""

import contextlib
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from engine.base import paths
from engine.base.background import in_thread, off_loop
from engine.case import Case, Outcome
from engine.diagnostics import self_test
from engine.diagnostics.lab_notes import LabNotes, add_notes
from engine.diagnostics.last_run import Run
from engine.diagnostics.rerun import run_afresh
from engine.diagnostics.signature import signature_of
from engine.events import Event, Progress, Reporter
from engine.lab.resets import ResetLimiter
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.runtimes.install import install_runtime
from engine.runtimes.store import Runtime, RuntimeStore, is_current

_REASON_CHARACTERS = 180


class Job:
    """What the runs of one lab command share. It installs runtimes, counts runs and limits GPU resets.

    Use it as a context manager. `remember` saves a run as the latest one, so that a report can be made of it.
    """

    def __init__(
        self,
        library: Library,
        devices: DeviceList,
        report: Reporter,
        remember: Callable[[Run], object] = lambda _: None,
    ) -> None:
        self.library, self.devices, self.report, self.remember = library, devices, report, remember
        self.runtimes = RuntimeStore(paths.runtimes())
        self.resets = ResetLimiter(paths.home(), report)
        self.runs = 0
        self.concluded: Run | None = None  # the run that this job's conclusions are about
        self.installed: list[str] = []  # the releases that were not there before this job
        self._cleanup = contextlib.ExitStack()
        self._self_test: Library | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    async def library_for(self, model: str) -> Library:
        """Return the library to find `model` in: the user's, or a temporary one if it is the self-test model."""
        if model != self_test.NAME or self.library.get(model):
            return self.library
        if self._self_test is None:
            made = await off_loop(self_test.SelfTestLibrary)
            self._self_test = self._cleanup.enter_context(contextlib.closing(made))
        return self._self_test

    async def runtime(self, name: str | None) -> Runtime:
        """Return the named release of the runtime, installing it first if necessary."""
        if found := self.runtimes.get(name):
            return found
        runtime = await in_thread(lambda report: install_runtime(self.runtimes, str(name), report), self.report)
        self.installed.append(runtime.name)
        return runtime

    async def run(self, case: Case, step: Progress, times: int = 1, *, capture: bool = False) -> Outcome:
        """Run a Case without safety checks up to `times` times, and return the first failure or else the last run.

        `step` is the progress to report as each run begins.
        """
        case = replace(case, runtime=(await self.runtime(case.runtime)).name)
        device = self.devices.resolve(case.device, plugins=is_current(case.runtime))
        library = await self.library_for(case.model.name)

        def relay(event: Event) -> None:
            if isinstance(event, Progress) and event.task == "convert":
                self.report(event)

        for _ in range(times):
            await self.admit(device)
            self.report(step)
            outcome = await run_afresh(case, library, self.devices, relay, safety_checks=False, capture=capture)
            self.count(device, outcome)
            if outcome.status != "ok":
                break
        return outcome

    async def conclude(self, run: Run, notes: LabNotes) -> None:
        """Make this the run that the next report is of, and keep what was found out about it for that report."""
        self.concluded = run
        await off_loop(self.remember, run)
        await off_loop(add_notes, paths.home(), run, notes)

    async def admit(self, device: Device) -> None:
        """Wait until it is safe to run on `device`. Raise TooManyResetsError if this job reset the GPU too often."""
        if device.is_gpu:
            await self.resets.admit()

    def count(self, device: Device, outcome: Outcome) -> None:
        """Record a finished run, and a GPU reset if it hung or lost the device."""
        self.runs += 1
        if device.is_gpu and (outcome.status == "hang" or outcome.device_lost):
            self.resets.count()


def why_untestable(outcome: Outcome) -> str | None:
    """Return why this run's release of the runtime cannot test the Case, or None if its result counts.

    A release that cannot start, or does not support the model, says nothing about the failure that is being
    investigated. A crash during the load does count, and so does an error from the device, which is known by its status
    code.
    """
    refused = outcome.status == "error" and not signature_of(outcome).has_code
    lacks_feature = (outcome.error or "").startswith("NotImplementedError")
    if outcome.status != "ok" and outcome.stage in ("start", "import"):
        return f"It cannot start: {outcome.exit or outcome.error}"
    return (
        f"It cannot load the model: {_last_words(outcome.error or '')}"
        if refused and (outcome.stage == "load" or lacks_feature)
        else None
    )


def _last_words(error: str) -> str:
    """Shorten an error to its end, since the runtime puts a source file and a C++ signature before the reason."""
    words = " ".join(error.split())
    return words if len(words) <= _REASON_CHARACTERS else "…" + words[-_REASON_CHARACTERS:].partition(" ")[2]
