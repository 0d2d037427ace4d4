"""Run one Case on every combination of some runtimes, devices and option values. Each combination is a cell."""

import itertools
from collections.abc import Callable
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from engine.base import paths
from engine.base.background import off_loop
from engine.base.errors import UsageError
from engine.case import Backend, Case, Options
from engine.diagnostics.grid import Cell, save_grid
from engine.diagnostics.signature import signature_of
from engine.events import Progress
from engine.inference.backend_choice import on_named_release
from engine.lab.job import Job
from engine.lab.resets import TooManyResetsError
from engine.prompt.options import validate
from engine.runtimes.install import InstallError
from engine.runtimes.releases import for_bare_graph
from engine.runtimes.store import OWN_NAME, is_own, own_runtime
from engine.worker import protocol

MOST_CELLS = 500
KEYS = (
    "adapter",
    "backend",
    *(name for name in Options.__struct_fields__ if name not in ("stop", "json_schema", "tools", "must_call")),
)
# Other accepted names for options and values, mostly the runtime's own, which people copy from bug threads.
_OTHER_KEYS = {
    "graph_optimization_level": "optimization",
    "optimisation": "optimization",
    "past_present_share_buffer": "share_buffer",
    "shared_buffer": "share_buffer",
    "max_length": "context",
}
_OTHER_VALUES = {"on": "true", "off": "false"} | {
    theirs.lower(): ours for ours, theirs in protocol.OPTIMIZATIONS.items()
}


def parse_variation(text: str) -> tuple[str, list[str]]:
    """Parse "KEY=A,B" into the name of the option to vary and its values, or raise a UsageError."""
    key, _, listed = (part.strip() for part in text.partition("="))
    key = key.replace("-", "_")
    key, values = _OTHER_KEYS.get(key, key), split_list(listed)
    if key not in KEYS or not values:
        raise UsageError(f"'{text}' is not KEY=A,B. The keys are: {', '.join(KEYS)}.")
    return key, values


def split_list(text: str) -> list[str]:
    """Split a comma-separated list, dropping blanks and duplicates."""
    return [*dict.fromkeys(filter(None, map(str.strip, text.split(","))))]


def for_runtimes(case: Case, runtimes: list[str], vary: dict[str, list[str]]) -> tuple[Case, str | None]:
    """Return the Case that a matrix starts from, and a notice if naming releases of GenAI changed its backend."""
    notice = on_named_release(case.backend) if runtimes and "backend" not in vary else None
    return replace(case, backend="genai") if notice else case, notice


def plan_cells(job: Job, case: Case, runtimes: list[str], devices: list[str], vary: dict[str, list[str]]) -> list[Cell]:
    """Return a cell for each combination. A bad name or value is refused here, before anything has run.

    If `runtimes` or `devices` is empty, the Case's own is used.
    """
    if case.graph and (other := next((key for key in vary if key != "optimization"), None)):
        raise UsageError(f"A bare ONNX file has no option {other}. Vary optimization, the runtimes or the devices.")
    if case.graph:
        wanted = runtimes or [case.runtime or OWN_NAME]
        runtimes = [own_runtime().bare_name if is_own(name) else for_bare_graph(name) for name in wanted]
    names = [
        found.name if (found := job.runtimes.get(name)) else job.runtimes.home_of(str(name)).name
        for name in runtimes or [case.runtime]  # type: ignore[list-item]
    ]
    ids = [job.devices.resolve(device).id for device in devices or [case.device]]
    combinations = itertools.product(dict.fromkeys(names), dict.fromkeys(ids), *vary.values())
    cells = [
        Cell(runtime=runtime, device=device, options=dict(zip(vary, values, strict=True)))
        for runtime, device, *values in itertools.islice(combinations, MOST_CELLS + 1)
    ]
    if len(cells) > MOST_CELLS:
        raise UsageError(f"That is more than {MOST_CELLS} cells. Vary fewer things at once.")
    for cell in cells:
        case_for(case, cell)
    return cells


def case_for(case: Case, cell: Cell) -> Case:
    """Return the Case with a cell's runtime, device and options applied, or raise a UsageError for a bad value."""
    options, adapter, backend = msgspec.structs.asdict(case.options), case.adapter, case.backend
    for key, spelled in cell.options.items():
        value = _OTHER_VALUES.get(spelled.lower(), spelled.lower())
        if key == "adapter":
            adapter = None if value == "none" else spelled
        elif key == "backend":
            if value not in get_args(Backend):
                raise UsageError(f"{cell.column} names no backend. The backends are: {', '.join(get_args(Backend))}.")
            backend = cast(Backend, value)
        else:
            options[key] = None if value == "default" else value
    try:
        converted = msgspec.convert(options, Options, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{cell.column} has a value that cannot be used ({error}). optimization is one of "
            f"{', '.join(protocol.OPTIMIZATIONS)}; task is complete or embed; a switch, such as share_buffer or think, "
            "is on or off; the others are numbers."
        ) from error
    validate(converted)
    return replace(case, runtime=cell.runtime, device=cell.device, adapter=adapter, backend=backend, options=converted)


async def run_matrix(
    job: Job, case: Case, cells: list[Cell], times: int = 1, on_change: Callable[[], None] = lambda: None
) -> None:
    """Run each cell, updating it in place and calling `on_change` as the matrix progresses.

    The results are saved for a later report, even if the matrix is cancelled part of the way through.
    """
    uninstallable: dict[str, InstallError] = {}
    try:
        for done, cell in enumerate(cells):
            cell.status = "running"
            on_change()
            try:
                if cell.runtime in uninstallable:
                    raise uninstallable[cell.runtime]
                step = Progress(f"Running {cell.runtime} on {cell.column}", done, len(cells))
                cell.outcome = await job.run(case_for(case, cell), step, times)
                cell.status, cell.summary = cell.outcome.status, str(signature_of(cell.outcome))
            except (InstallError, TooManyResetsError) as error:
                if isinstance(error, InstallError):
                    uninstallable[cell.runtime] = error
                cell.status, cell.summary = "skipped", f"skipped: {error}"
    finally:
        for cell in cells:
            if cell.status in ("waiting", "running"):
                cell.status, cell.summary = "skipped", "not run"
        on_change()
        await off_loop(save_grid, paths.home(), case, cells)
