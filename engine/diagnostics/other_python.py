"""Check another Python environment. Its self-tests are stand-alone scripts, which that Python runs itself."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import WRONG_STAGE, BareGraph, Case, Finding, ModelRef, Outcome
from engine.diagnostics import packages, repro, self_test, versions
from engine.diagnostics.doctor import Checkup, assessed
from engine.diagnostics.machine_query import MachineFacts, query_machine
from engine.diagnostics.program_run import run_of
from engine.events import Progress, Reporter
from engine.graphs.graph import Graph
from engine.models.library import Library
from engine.programs.watcher import Watched, Watcher
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of

_PATIENCE_S = 180
_WRITTEN = re.compile(r"It wrote: (\[[\d, ]*\])")
_NO_RUNTIME = Finding(
    "installation",
    "This Python has no ONNX Runtime",
    "Neither onnxruntime nor onnxruntime-genai is among its packages.",
    "Check that this is the Python that your program uses, or install the runtime into it.",
)


async def check_python(python: Path, devices: DeviceList, report: Reporter) -> Checkup:
    """Do as `check_up` for the environment of another Python. `python` may also be the folder of a virtual one."""
    if python.is_dir():
        inside = (python / name for name in ("Scripts/python.exe", "python.exe", "bin/python"))
        python = next(filter(Path.is_file, inside), python)
    report(Progress("Asking that Python for its packages"))
    command = str(python.absolute()) if python.is_file() else str(python)
    if not (asked := (await _watch(command, "-c", "pass")).pythons):
        raise UserError(
            f"{python} did not start as Python 3.9 or later. Give the path of the Python that your program uses."
        )
    notes, machine = asked[-1], await query_machine(devices.devices) if sys.platform == "win32" else MachineFacts()
    installed = await off_loop(packages.everything, notes.path)
    outcomes, not_run = dict[Device, Outcome](), dict[Device, str]()
    with contextlib.closing(await off_loop(self_test.SelfTestLibrary)) as library:
        for device in sorted(
            (each for each in devices.usable() if not each.is_alternative), key=lambda each: each.is_gpu
        ):
            if reason := _why_not(device, installed):
                not_run[device] = reason
                continue
            report(Progress(f"Running the self-test on {device.name}"))
            outcomes[device] = await _self_test(command, device, installed, library, devices)
    libraries = {path: version for outcome in outcomes.values() for path, version in outcome.libraries.items()}
    rows = await off_loop(versions.environment_rows, notes.python, notes.path, devices.devices, machine)
    checkup = assessed(rows + versions.program_library_rows(libraries), outcomes, not_run)
    return checkup if outcomes else replace(checkup, findings=[_NO_RUNTIME, *checkup.findings])


def _why_not(device: Device, installed: dict[str, str]) -> str | None:
    own = [
        name
        for name, version in installed.items()
        if name.startswith(("onnxruntime", "ort-")) and packages.family(name, version)
    ]
    binding = provider_of(device).binding(device)
    if not own:
        return "this Python has no ONNX Runtime."
    if binding.plugin and binding.plugin.replace("_", "-") not in installed:
        return f"this Python lacks the package {binding.plugin.replace('_', '-')}."
    if binding.uses_direct3d and not any(re.search("directml|winml|windowsml", name) for name in own):
        return "this Python has no package variant of the runtime for DirectML."
    return None


async def _self_test(
    python: str, device: Device, installed: dict[str, str], library: Library, devices: DeviceList
) -> Outcome:
    """Run the self-test model if that Python has GenAI, and otherwise a small graph, which checks its own result."""
    arguments = []
    if any(name.startswith("onnxruntime-genai") for name in installed):
        script = await repro.script_for(self_test.self_test_case(device.key), Outcome(), library, devices, installed)
        arguments.append(str(library.find(self_test.NAME).path_for(device.layout)))
    else:
        case = Case(model=ModelRef("self-test.onnx"), device=device.key, graph=BareGraph(tolerance=0.01))
        script = repro.graph_script(case, Outcome(stage=WRONG_STAGE), _small_graph(), installed, devices, embed=True)
    with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as scratch:
        (path := Path(scratch, "self_test.py")).write_text(script, encoding="utf-8")
        watched = await _watch(python, str(path), *arguments)
    outcome = (await run_of(watched, library, devices, MachineFacts())).outcome
    assert outcome
    written = next((found[1] for line in outcome.log if (found := _WRITTEN.search(line.text))), "")
    error = outcome.error or next((line.text for line in reversed(outcome.log) if line.source == "program"), None)
    return replace(outcome, text=written, output_tokens=len(re.findall(r"\d+", written)), error=error)


async def _watch(*command: str) -> Watched:
    watcher = Watcher(list(command))
    watcher.layers, watcher.timeout_s = False, _PATIENCE_S
    return await watcher.run()


def _small_graph() -> Graph:
    weights = numpy_helper.from_array(np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 8]) for name in "xy")
    graph = helper.make_graph(nodes, "self-test", [x], [y], [weights])
    return Graph(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)]), Path())
