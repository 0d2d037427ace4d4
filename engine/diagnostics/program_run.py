"""Make a Case and an Outcome of what was seen of someone's own program, to explain and report it like our runs."""

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from typing import cast

import msgspec
from msgspec.structs import replace

from engine import known_issues
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.log_search import as_bytes
from engine.case import (
    BareGraph,
    Case,
    DeviceInUse,
    ExitStatus,
    Finding,
    ModelRef,
    Optimization,
    Options,
    Outcome,
    Status,
)
from engine.diagnostics import packages, versions
from engine.diagnostics.clues import read_clues
from engine.diagnostics.faults import culprit_in, loaded_release_facts
from engine.diagnostics.last_run import Run
from engine.diagnostics.machine_query import MachineFacts
from engine.diagnostics.pinning import pin
from engine.diagnostics.records import Program, Row
from engine.diagnostics.repro import script_for
from engine.diagnostics.run_causes import model_facts
from engine.inference import capture, codes
from engine.models.folder import CONFIG_NAME
from engine.models.library import Library
from engine.programs.notes import PythonNotes
from engine.programs.watcher import Watched
from engine.providers.device_list import DeviceList
from engine.providers.directml import format_luid
from engine.providers.provider import Sighting, unconfirmed
from engine.providers.table import provider_of
from engine.runtimes.releases import BARE, parse_release
from engine.worker.protocol import OPTIMIZATIONS

_FATAL_SIGNALS = "SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP"
_SHELL_SIGNAL_BASE, _CONTROL_C_EXIT = 128, 0xC000013A
_NO_NOTES = PythonNotes("")
_SEARCH_OPTIONS = {"max_length": "context", "past_present_share_buffer": "share_buffer"}
_SEARCH_OPTIONS |= {name: name for name in ("top_k", "top_p", "temperature", "repetition_penalty")}


def outcome_of(watched: Watched, devices: DeviceList) -> Outcome:
    """Return how the program ended, without findings."""
    notes, ending = _python_of(watched), watched.ending
    status, exit_status = _status(watched, notes)
    call = _call_of(notes)
    device = _device(watched, call, devices)
    on_directml = bool(device and provider_of(device).uses_direct3d)
    unasked = (
        capture.unasked_state(on_directml, call.stage) if notes.uses_runtime or not on_directml else "not switched on"
    )
    came_on = notes.layers | {"debugger": True}
    return Outcome(
        status=status,
        stage=call.stage,
        device=device,
        search=call.search,
        error=None if status == "ok" else _error(watched, notes, status),
        exit=exit_status,
        crash=capture.crash_of(ending.fault, notes.stack if status == "crash" else notes.traceback),
        device_lost=bool(notes.removed),
        libraries=watched.libraries,
        layers=capture.layers(came_on, watched.log, unasked) if sys.platform == "win32" and watched.has_layers else [],
        log=watched.log,
        notices=_notices(watched, notes),
    )


async def run_of(watched: Watched, library: Library, devices: DeviceList, machine: MachineFacts) -> Run:
    """Return the program's run with its findings, the versions that it used, and a script that repeats its failure."""
    notes, outcome = _python_of(watched), outcome_of(watched, devices)
    installed = await off_loop(packages.everything, notes.path)
    case = await off_loop(_case_of, watched, _call_of(notes), outcome)
    if case.model.name:
        case = await pin(case, library, devices)
    rows = await off_loop(_rows, watched, notes, case, devices, machine)
    findings = await off_loop(_findings, watched, case, outcome, installed, rows, library, devices)
    uses_genai = notes.api == "genai" or (
        not notes.api and any("genai" in PureWindowsPath(path).name.lower() for path in watched.libraries)
    )
    script = None
    if case.model.name and outcome.device and outcome.status != "ok":
        with contextlib.suppress(UserError, OSError, ValueError):  # without a script, the issue gives the command
            wanted = installed if notes.uses_runtime else await off_loop(_own_packages)
            script = await script_for(replace(case, runtime=None), outcome, library, devices, wanted)
    case = replace(case, runtime=_release(installed, bare=bool(case.graph)))
    command = subprocess.list2cmdline(watched.command) if sys.platform == "win32" else shlex.join(watched.command)
    command = command.encode("utf-8", "replace").decode()
    program = Program(command, bool(notes.python), uses_genai, rows, installed, watched.ending.handled, script)
    outcome = replace(outcome, findings=findings, model=case.model.name or None, runtime=case.runtime)
    return Run(case=case, outcome=outcome, guarded=False, program=program)


def _own_packages() -> dict[str, str]:
    return {name: each.version for name, each in packages.installed().items()}


def _python_of(watched: Watched) -> PythonNotes:
    """Return the notes of the Python process that tells most about the failure."""
    crashed = watched.ending.crashed and watched.ending.crashed[0]

    def weight(notes: PythonNotes) -> tuple[bool, ...]:
        has_died = notes.pid == crashed or (sys.platform != "win32" and bool(notes.stack))
        return has_died, notes.failed is not None, notes.uses_runtime, bool(notes.traceback)

    return max(reversed(watched.pythons), key=weight, default=_NO_NOTES)


def _call_of(notes: PythonNotes) -> PythonNotes:
    """Return the notes at the call in which the process died, or else at the latest one that raised an error."""
    return notes.failed if notes.failed and notes.stage == "idle" else notes


def _status(watched: Watched, notes: PythonNotes) -> tuple[Status, ExitStatus | None]:
    ending, code = watched.ending, watched.ending.code
    if ending.fault:
        return "crash", ExitStatus(code, *codes.windows_code(ending.fault.code))
    if watched.was_stopped:
        return "hang", None
    by_shell = sys.platform != "win32" and code > _SHELL_SIGNAL_BASE  # which passes a child's signal on in this way
    status = codes.exit_status(_SHELL_SIGNAL_BASE - code if by_shell else code)
    is_ntstatus = sys.platform == "win32" and code >> 30 == 3 and code not in (_CONTROL_C_EXIT, 0xFFFFFFFF)
    if status.name in _FATAL_SIGNALS or is_ntstatus or (status.name == "SIGKILL" and not by_shell):
        return "crash", replace(status, code=code)
    own = (
        codes.exit_status(code)
        if code < 0 or code >> 31
        else ExitStatus(code, f"exit code {code}", "the program ended with this status")
    )
    if notes.stack and (sys.platform != "win32" or code == 3):  # a child crashed, or abort() ran on Windows
        return "crash", own
    return ("error", own) if code else ("ok", None)


def _is_thrown(watched: Watched) -> bool:
    """Return whether the program died of an exception of C++ or .NET, whose place says nothing of its cause."""
    return bool(watched.ending.fault and watched.ending.fault.code >> 28 == 0xE)


def _error(watched: Watched, notes: PythonNotes, status: Status) -> str | None:
    if status == "hang":
        return "It was stopped before it ended by itself."
    if status == "crash" and not _is_thrown(watched):
        return None
    raised = [line.text for line in watched.log if line.source == "runtime"]
    last = [line for line in notes.traceback if not line.startswith((" ", "Traceback"))]
    output = "\n".join(line.text for line in watched.log if line.source in ("program", "onnxruntime"))
    return raised[-1] if raised else last[-1][:2000] if last else read_clues(as_bytes(output)).message


def _device(watched: Watched, call: PythonNotes, devices: DeviceList) -> DeviceInUse | None:
    """Return the device that the program used or asked for, if it is one of those that we know."""
    luid = _python_of(watched).luid
    asked = call.providers[0].lower() if call.providers else ""
    gpus = [device for device in devices.usable() if provider_of(device).uses_direct3d]
    loads_directml = any(PureWindowsPath(path).name.lower() == "directml.dll" for path in watched.libraries)
    if asked.startswith("cpu") or (call.api and not asked and luid is None and not loads_directml):
        return unconfirmed(devices.cpu, "The program asked for no GPU.")
    if gpus and luid is not None:
        seen = next((gpu for gpu in gpus if gpu.luid == format_luid(luid)), gpus[0])
        return provider_of(seen).identify(seen, Sighting("DirectML", luid, 0), gpus)
    if gpus and (asked.startswith(("dml", "directml")) or (loads_directml and not asked)):
        return unconfirmed(gpus[0], "The program uses DirectML, but which GPU it chose could not be seen.")
    return None


def _case_of(watched: Watched, call: PythonNotes, outcome: Outcome) -> Case:
    """Return a Case that asks of the runtime what the program did. Its model has no name if none was seen."""
    given = (watched.working_folder / part.rpartition("=")[2] for part in watched.command[1:] if 0 < len(part) < 1000)
    path = Path(call.model) if call.model else next(filter(_is_model, given), None)
    device = outcome.device.id if outcome.device else "auto"
    if path is None:
        return Case(model=ModelRef(""), options=Options(seed=0))
    if call.api == "onnxruntime" or (not call.api and path.is_file()):
        level = cast(
            Optimization | None, next((ours for ours, theirs in OPTIMIZATIONS.items() if theirs == call.level), None)
        )
        return Case(
            model=ModelRef(str(path)),
            device=device,
            options=Options(seed=0, optimization=level),
            graph=BareGraph(call.shapes),
        )
    options = {ours: call.search[theirs] for theirs, ours in _SEARCH_OPTIONS.items() if theirs in call.search}
    chosen = Options(seed=0, max_tokens=32)
    with contextlib.suppress(msgspec.ValidationError):
        chosen = msgspec.convert({**options, "seed": 0, "max_tokens": 32}, Options, strict=False)
    return Case(model=ModelRef(str(path)), device=device, options=chosen, prompt_tokens=min(call.tokens or 8, 400_000))


def _is_model(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return path.is_file() if path.suffix.lower() == ".onnx" else (path / CONFIG_NAME).is_file()
    return False


def _release(installed: dict[str, str], *, bare: bool) -> str | None:
    """Return the name of the release that the program's Python has, if the lab can install that."""
    for name, version in installed.items():
        with contextlib.suppress(UserError):
            if (release := parse_release(f"{BARE}-{version}" if bare else version)).package == name:
                return str(release)
    return None


def _rows(watched: Watched, notes: PythonNotes, case: Case, devices: DeviceList, machine: MachineFacts) -> list[Row]:
    rows = versions.environment_rows(notes.python, notes.path, devices.devices, machine)
    rows += versions.program_library_rows(watched.libraries)
    return rows + (versions.graph_rows(Path(case.model.name)) if case.graph else [])


def _findings(
    watched: Watched,
    case: Case,
    outcome: Outcome,
    installed: dict[str, str],
    rows: list[Row],
    library: Library,
    devices: DeviceList,
) -> list[Finding]:
    notes = _python_of(watched)
    facts = packages.facts(
        {name: version for name, version in installed.items() if name.startswith(("onnxruntime", "ort-"))}
    )
    facts |= loaded_release_facts(watched.libraries)
    if case.model.name:
        # The error is left out, so that a setting that the runtime refused is not blamed on DML Chat.
        facts |= model_facts(case, replace(outcome, error=None), library, devices)
    if outcome.device and provider_of(outcome.device).uses_direct3d:
        facts["on-directml"] = ""
    crash = outcome.crash if outcome.crash and not _is_thrown(watched) else None
    if crash and (culprit := culprit_in(crash.native_stack or [f"{crash.module or ''}+"], watched.libraries)):
        # Whatever crashes during a call of the runtime was called by it.
        untold = ["fault-in-system", *["fault-elsewhere"] * (notes.stage != "idle")]
        facts |= {name: text for name, text in culprit.facts().items() if name not in untold}
    removed = codes.windows_code(notes.removed)[0] if notes.removed else ""
    texts = [*(line.text for line in watched.log), *notes.traceback, str(outcome.exit or ""), removed]
    found = known_issues.match("\n".join(texts), facts)
    if outcome.status == "ok":  # a guess about a run that ended well would be a false alarm
        found = [each for each in found if each.id not in ("access-violation", "fail-fast-crash")]
    return known_issues.first_of_each(
        [*found, *versions.findings_of(rows)] if notes.uses_runtime or not notes.python else found
    )


def _notices(watched: Watched, notes: PythonNotes) -> list[str]:
    ending, notices = watched.ending, list[str]()
    if ending.crashed:
        notices.append(f"The process that crashed was {ending.crashed[1]}.")
    if ending.left and not watched.was_stopped:
        notices.append(f"These processes outlived the program, and were ended: {', '.join(ending.left[:10])}.")
    if not notes.python and any("pybind11_state" in path or "onnxruntime_genai." in path for path in watched.libraries):
        notices.append(
            "Python ran with -I, -E or -S, or is embedded or older than 3.9, so it was seen only from outside."
        )
    return notices
