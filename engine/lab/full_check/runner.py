"""Run all of the full check's rows within its time, with the most telling ones first."""

import asyncio
import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import get_args

import msgspec

from engine.base.background import off_loop
from engine.base.errors import UserError, describe
from engine.diagnostics import self_test
from engine.diagnostics.doctor import overview
from engine.diagnostics.redaction import Redactor
from engine.events import Progress, Reporter
from engine.inference.backend_choice import BACKEND_TITLES
from engine.inference.capture import LAYER_NAMES
from engine.lab.bench import Workload, bench_figures, run_bench
from engine.lab.full_check import specimens, system_checks
from engine.lab.full_check.backend_checks import BackendChecks, References
from engine.lab.full_check.results import Check, FailedError, FullCheck, GpuLostError, NotTriedError, Verdict, expect
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.shared_types import BackendName

LIMIT_S = 285.0  # which leaves time to end the last worker within five minutes
_QUICK = 200  # tokens a second of the self-test model, from which the larger model is worth the wait
_SLOWEST = 5  # tokens a second of the larger model
_SYSTEM, _BY_HAND = "This computer", "Left to a person"
_LEFT_OUT = {
    "A hung, reset or removed GPU": "The check never resets a GPU.",
    "Sleep, resume and a driver update": "It would interrupt your work.",
    "Real models: overflow in fp16, compile time and long prompts": "It needs a download. Use 'compare' and 'bench'.",
    "Other releases of the runtime": "It needs downloads. Use 'matrix'.",
    "Programs in .NET or for 32 bits, and servers that npx or uvx starts": "It needs those programs.",
    "The firewall, OneDrive, and LM Studio's and Ollama's folders": "It needs your own files and settings.",
    "The theme, fonts, icons, the tray and screen readers": "It needs someone to look and listen.",
}


async def run_full_check(devices: DeviceList, report: Reporter, limit_s: float = LIMIT_S) -> FullCheck:
    """Return every row. Those that there was no time for are marked as not tried."""
    began_s = time.monotonic()
    report(Progress("Making the models"))
    with (
        tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as scratch,
        contextlib.closing(await off_loop(self_test.SelfTestLibrary)) as library,
    ):
        runner = _Runner(library, devices, Path(scratch), report, began_s + limit_s)
        await runner.run()
    checks = runner.checks + [Check(_BY_HAND, name, "not tried", why) for name, why in _LEFT_OUT.items()]
    sections = list(dict.fromkeys(check.section for check in checks))
    checks.sort(key=lambda check: sections.index(check.section))
    result = FullCheck(checks, (await off_loop(overview, devices)).versions, time.monotonic() - began_s)
    return msgspec.convert(Redactor().document(msgspec.to_builtins(result)), FullCheck)


class _Runner:
    def __init__(self, library: Library, devices: DeviceList, scratch: Path, report: Reporter, until_s: float) -> None:
        self._library, self._devices, self._scratch = library, devices, scratch
        self._report, self._until_s = report, until_s
        self.checks: list[Check] = []
        self._references: References | None = None
        self._lost: set[str] = set()  # the GPUs, by LUID or else by id
        self._speeds: dict[tuple[Device, BackendName], float] = {}  # of the self-test model

    async def run(self) -> None:
        first = self._devices.resolve("auto")
        order = sorted(self._devices.usable(), key=lambda each: (each.is_alternative, not each.is_gpu, each != first))
        await self._check(_SYSTEM, "Listing the GPUs", lambda: system_checks.gpus(self._devices))
        await self._check(_SYSTEM, "The CPU's replies, for reference", self._make_references)
        for device in (each for each in order if not each.is_alternative):
            await self._check_device(device)
        await self._check(_SYSTEM, "A model's files", lambda: system_checks.model_files(self._devices))
        if sys.platform == "win32":
            await self._check(_SYSTEM, "Renaming new files", lambda: system_checks.renames(self._scratch))
            await self._check(_SYSTEM, "Windows' event log", system_checks.event_log)
            await self._check(_SYSTEM, "Capturing a program", system_checks.capture)
        await self._check_speeds()
        for device in (each for each in order if each.is_alternative):
            await self._check_device(device)
        await self._check_speeds()

    async def _check_speeds(self) -> None:
        for device, backend in self._speeds:
            speed = functools.partial(self._speed, device, backend)
            await self._check(_section(device, backend), "Speed", speed, device)
        self._speeds.clear()

    async def _make_references(self) -> str:
        adapters = [await off_loop(specimens.write_adapter, self._scratch / f"lora-{n}", n) for n in (1, 2)]
        self._references = await References.make(self._library, self._devices, adapters)
        return "GenAI ran the self-test model on the CPU, with and without adapters."

    async def _check_device(self, device: Device) -> None:
        if self._references is None:
            self.checks.append(Check(_section(device), "All checks", "not tried", "There is no reference."))
            return
        for backend in get_args(BackendName):
            checks = BackendChecks(self._library, self._devices, device, backend, self._references)
            rows = {"The result": checks.result, "The cache between turns": checks.cache}
            if device.is_gpu:
                rows |= {"Evidence of the device": checks.evidence, "Video memory": checks.memory}
            try:
                for name, work in (rows | {"Leaks": checks.leaks, "LoRA switching": checks.adapters}).items():
                    await self._check(_section(device, backend), name, work, device)
            finally:
                await checks.close()
            self._speeds[device, backend] = checks.speed
        if device.is_gpu and not device.is_alternative:
            gpu = system_checks.GpuChecks(self._library, self._devices, device, self._scratch)
            rows = {"The driver's rounding": gpu.rounding}
            if device.luid:
                rows |= {"DirectML's error trail": gpu.error_trail, "Capture": gpu.captured_run}
                rows |= {name: functools.partial(gpu.layer, source) for source, name in LAYER_NAMES.items()}
            for name, work in rows.items():
                await self._check(_section(device), name, work, device)

    async def _speed(self, device: Device, backend: BackendName) -> str:
        if not (speed := self._speeds[device, backend]):
            raise NotTriedError("The model does not run here.")
        if speed < _QUICK:
            figure = f"A model of two layers writes {speed:,.1f} tokens a second"
            expect(speed >= 1, f"{figure}, which no real model could use.")
            return f"{figure}. The larger model was skipped."
        if not self._library.get(specimens.LARGER):
            await off_loop(specimens.add_larger_model, self._library, self._scratch)
        workload = Workload(prompt_tokens=128, output_tokens=32, rounds=2)
        bench = await run_bench(
            self._library, self._devices, specimens.LARGER, device.key, workload, lambda _: None, backend=backend
        )
        result = bench.results[0]
        if result.status == "hang":
            raise GpuLostError(result.error)
        expect(result.status == "ok", str(result.error))
        figures = ", ".join(f"{name.lower()} {value}" for name, value in list(bench_figures(result).items())[:5])
        expect((result.tokens_per_second or 0) >= _SLOWEST, f"A small model is below reading speed: {figures}.")
        return f"With 38 million weights: {figures}."

    async def _check(
        self, section: str, name: str, work: Callable[[], Awaitable[str]], device: Device | None = None
    ) -> None:
        self._report(Progress(f"{section}: {name}"))
        gpu, left_s = device and (device.luid or device.id), self._until_s - time.monotonic()
        status: Verdict
        try:
            if gpu in self._lost:
                raise NotTriedError("This GPU hung or was reset in an earlier check.")
            if left_s <= 0:
                raise TimeoutError
            status, detail = "passed", await asyncio.wait_for(work(), left_s)
        except TimeoutError:
            status, detail = "not tried", "The time was up."
        except NotTriedError as reason:
            status, detail = "not tried", str(reason)
        except FailedError as failure:
            status, detail = "failed", str(failure)
            self._lost |= {gpu} if gpu and isinstance(failure, GpuLostError) else set()
        except (UserError, OSError) as error:
            status, detail = "failed", describe(error)
        self.checks.append(Check(section, name, status, detail))


def _section(device: Device, backend: BackendName | None = None) -> str:
    how = ", ".join([provider_of(device).title] * device.is_gpu + ([BACKEND_TITLES[backend]] if backend else []))
    return f"{device.id}: {device.name}" + f" ({how})" * bool(how)
