"""The checks of what the app needs from the system and its drivers, whichever backend runs.

Each returns its detail if it passes.
"""

import contextlib
import shutil
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.files import rename
from engine.case import Case, Outcome
from engine.diagnostics import debug_layer
from engine.diagnostics.event_entries import CRASH_DAYS, recent_crashes
from engine.diagnostics.rerun import run_afresh
from engine.diagnostics.self_test import NAME, SelfTestLibrary, self_test_case
from engine.inference.host import ModelHost
from engine.lab.full_check import specimens
from engine.lab.full_check.results import NotTriedError, expect, succeeded
from engine.lab.probe import graph_case
from engine.models.library import Library
from engine.programs.watcher import Watcher
from engine.providers.device_list import DeviceList
from engine.providers.devices import CPU, Device

_RENAMES = 20
_CRASH = "import faulthandler; faulthandler._read_null()"


async def gpus(devices: DeviceList) -> str:
    found = [device for device in devices.usable() if device.is_gpu and not device.is_alternative]
    expect(not devices.problem, str(devices.problem))
    if not found:
        expect(not devices.expects_gpu, "No GPU with DirectX 12 is listed.")
        raise NotTriedError("No GPU is listed.")
    return "; ".join(f"{gpu.id} is {gpu.name}, {gpu.kind}, with the driver {gpu.driver}" for gpu in found) + "."


async def model_files(devices: DeviceList) -> str:
    """Run a model from a folder whose name is outside the code page, and remove it while the worker has it open."""
    with contextlib.closing(await off_loop(SelfTestLibrary, "dmlchat-Zoë 李-")) as library:
        host, folder = ModelHost(library, devices), library.find(NAME).path
        try:
            succeeded(await host.run(self_test_case(CPU)))
            files = sorted(folder.rglob("*"))
            try:
                await off_loop(library.remove, NAME)
            except UserError:
                expect(sorted(folder.rglob("*")) == files, "Removing a loaded model was refused, but files were lost.")
                return "A model runs from a path in other scripts. Removing it is refused while it is loaded."
            expect(library.get(NAME) is None, "A model that was removed is still listed.")
            return "A model runs from a path in other scripts, and can be removed while it is loaded."
        finally:
            await host.close()


async def renames(scratch: Path) -> str:
    """A virus scanner opens each new program, which stops its folder from being renamed for a moment."""

    def longest_s() -> float:
        waits = []
        for number in range(_RENAMES):
            (folder := scratch / f"new-{number}").mkdir()
            shutil.copy(sys.executable, folder)
            began_s = time.monotonic()
            shutil.rmtree(rename(folder, scratch / f"renamed-{number}"), ignore_errors=True)
            waits.append(time.monotonic() - began_s)
        return max(waits)

    return f"{_RENAMES} new folders were renamed, each within {await off_loop(longest_s):.2f} s."


async def event_log() -> str:
    found = await off_loop(recent_crashes)
    return f"It can be read. Crashes in the runtime and GPU resets in the last {CRASH_DAYS} days: {len(found)}."


async def capture() -> str:
    watcher = Watcher([sys.executable, "-c", _CRASH])
    watcher.timeout_s = 60
    fault = (await watcher.run()).ending.fault
    expect(fault, "The debugger saw no crash in a program that crashes on purpose. Security software may forbid it.")
    assert fault
    expect(fault.module and fault.stack, "The debugger saw the crash, but not where it happened.")
    return f"The debugger traced a deliberate crash to {Path(fault.module).name}, with {len(fault.stack)} frames."


class GpuChecks:
    """The checks of one GPU's diagnostics."""

    def __init__(self, library: Library, devices: DeviceList, device: Device, scratch: Path) -> None:
        self._library, self._devices, self._device, self._scratch = library, devices, device, scratch
        self._captured: Outcome | None = None

    async def rounding(self) -> str:
        path = await off_loop(specimens.write_sound_graph, self._scratch / "sound.onnx")
        succeeded(await self._run(graph_case(path), capture=False))
        return "A sound fp16 graph stays under the threshold of probe."

    async def error_trail(self) -> str:
        path = await off_loop(specimens.write_refused_graph, self._scratch / "refused.onnx")
        outcome = await self._run(graph_case(path), capture=True)
        if outcome.status == "ok":
            raise NotTriedError("DirectML accepted a graph that it was expected to refuse.")
        if outcome.status != "error" or outcome.device_lost:
            succeeded(outcome)
        trail = [line for line in outcome.log if line.source == "debugger" and "80070057" in line.text]
        expect(trail, "DirectML refused a five-dimensional MatMul, but the debugger heard nothing of why.")
        return f"DirectML refused a five-dimensional MatMul, and the debugger heard {len(trail)} lines on why."

    async def captured_run(self) -> str:
        self._captured = outcome = succeeded(await self._run(self_test_case(CPU), capture=True))
        placed = ", ".join(f"{count} on {provider}" for provider, count in outcome.nodes.items())
        expect(placed, "The verbose log does not say where the graph's nodes ran.")
        replaced = any(layer.source == "agility-sdk" for layer in outcome.layers)
        return f"The model runs with capture on. Its nodes: {placed}." + " It used Windows' own Direct3D 12." * replaced

    async def layer(self, source: str) -> str:
        if self._captured is None:
            raise NotTriedError("The model does not run with capture on.")
        layer = next(each for each in self._captured.layers if each.source == source)
        if layer.state == "not available":
            raise NotTriedError(f"It is not installed. {debug_layer.steps([layer])[layer.name]}")
        expect(layer.state in ("on, and silent", "on, with messages"), f"It is {layer.state}.")
        return f"It is {layer.state}."

    async def _run(self, case: Case, *, capture: bool) -> Outcome:
        case = replace(case, device=self._device.key)
        return await run_afresh(case, self._library, self._devices, lambda _: None, capture=capture)
