"""Write a failing Case as a standalone script that needs only the runtime, and check that the script fails too."""

import asyncio
import itertools
import os
import shutil
import subprocess
from pathlib import Path

from engine.base.background import off_loop
from engine.base.files import replacing
from engine.case import Case, Outcome
from engine.diagnostics.repro import genai_script
from engine.diagnostics.signature import signature_of
from engine.events import Progress
from engine.inference import codes
from engine.inference.plan import Choice, Plan
from engine.inference.planner import Planner
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError

_PATIENCE_S = 600
# This starts the script as a worker is started, so that it can import only the chosen release's packages.
_WITH_SITE = "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_path(sys.argv.pop(), run_name='__main__')"


async def write_repro(job: Job, case: Case, outcome: Outcome, path: Path) -> str:
    """Write the script to `path`, with copies of the files that it needs, then run it and describe how it ended."""
    library = await job.library_for(case.model.name)
    plan = await Planner(library, job.devices).plan_for(Choice.of(case))
    files = {"graph": plan.mount.graph, "adapter": plan.mount.file}
    if library is not job.library:
        files["model"] = plan.folder.path  # the self-test model, whose temporary folder is about to be deleted
    beside = await off_loop(_copy_beside, path, files)
    folder = _without_user_name(Path(plan.load.folder))
    script = await genai_script(plan, case, outcome, job.devices, plan.runtime.packages, beside, folder)
    await off_loop(_write, path, script)
    return await _try_script(job, plan, path, outcome)


def free_script_path(folder: Path) -> Path:
    """Return repro.py in `folder`, or repro-2.py and so on, so that an earlier shrink's script is never replaced."""
    names = ("repro.py" if number == 1 else f"repro-{number}.py" for number in itertools.count(1))
    return next(folder / name for name in names if not (folder / name).exists())


def _write(path: Path, script: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(script, encoding="utf-8")


def _copy_beside(script: Path, files: dict[str, Path | None]) -> dict[str, str]:
    """Copy each file or folder next to the script, and return the copies' names under the same keys."""
    names = {}
    script.parent.mkdir(parents=True, exist_ok=True)
    for kind, source in files.items():
        if source:
            target = script.with_name(f"{script.stem}-{kind}{source.suffix}")
            shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copyfile(source, target)
            names[kind] = target.name
    return names


def _without_user_name(folder: Path) -> str:
    return f"~/{folder.relative_to(Path.home()).as_posix()}" if folder.is_relative_to(Path.home()) else str(folder)


async def _try_script(job: Job, plan: Plan, path: Path, expected: Outcome) -> str:
    """Run the script unless that would endanger the GPU, and return a sentence that compares it with `expected`."""
    if expected.status == "hang" or expected.device_lost:
        return f"{path.name} was not run, because this failure hangs or resets the device."
    try:
        await job.admit(plan.device)
    except TooManyResetsError:
        return f"{path.name} was not run, because the GPU was reset too often already."
    job.report(Progress(f"Running {path.name}"))
    script, site = str(path.absolute()), plan.runtime.site
    command = [plan.runtime.python, "-I", *(["-S", "-c", _WITH_SITE, script, str(site)] if site else [script])]
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    try:
        output = (await asyncio.wait_for(off_loop(process.communicate), _PATIENCE_S))[0]
    except TimeoutError:
        return f"{path.name} did not end within {_PATIENCE_S // 60} minutes, and was stopped."
    finally:
        process.kill()
    if process.returncode == 0:
        return f"{path.name} does NOT fail by itself. The failure may be flaky, or need the app."
    if expected.exit:
        seen = Outcome(status="crash", exit=(status := codes.exit_status(process.returncode)))
        ending = status.name
    else:
        trace = output.replace(b"\0", b"").decode("utf-8", "replace").rpartition("Traceback (most recent")[2]
        ending = " ".join(line for line in trace.splitlines()[1:] if not line.startswith(" ")).strip()
        seen = Outcome(status="error", error=ending)
    same = signature_of(seen).cause == signature_of(expected).cause
    return f"{path.name} fails by itself, {'in the same way' if same else 'but in another way'}: {ending[:300]}"
