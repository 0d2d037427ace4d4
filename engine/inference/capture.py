"""Read from a worker's log which debug layers were on, where the graph's nodes ran, and where it crashed."""

import itertools
import re
from typing import Any

from engine.case import Crash, Layer, LayerState, LogLine

LAYER_NAMES = {
    "dml-layer": "DirectML debug layer",
    "d3d12-layer": "Direct3D 12 debug layer",
    "dred": "DRED",
    "debugger": "Debug output",
}
_WITHOUT_AGILITY = Layer(
    "agility-sdk", "The runtime's Direct3D 12 (Agility SDK)", "replaced by Windows' own, which the debug layer needs"
)
_PLACEMENT = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_FATAL = re.compile(r"Fatal Python error|Windows fatal exception")


def layers(came_on: dict[str, bool], log: list[LogLine], unasked: LayerState) -> list[Layer]:
    """Return the state of each debug layer. One that was never asked for is not in `came_on`, and is `unasked`."""
    heard = {line.source for line in log}

    def state(source: str) -> LayerState:
        if source not in came_on:
            return "on, with messages" if source in heard else unasked
        if not came_on[source]:
            return "not available"
        if source in heard:
            return "on, with messages"
        unheard = source == "dml-layer" and not came_on.get("d3d12-layer") and not came_on.get("debugger")
        return "on, but unreadable" if unheard else "on, and silent"

    states = [Layer(source, name, state(source)) for source, name in LAYER_NAMES.items()]
    return [*states, _WITHOUT_AGILITY] if came_on.get(_WITHOUT_AGILITY.source) else states


def unasked_state(on_directml: bool, stage: str) -> LayerState:
    """Return the state of a layer that our hook never asked for. Before 0.7.0, GenAI makes its device past the hook."""
    if not on_directml:
        return "not used"
    return "not reached" if stage in ("start", "import", "load") else "cannot be switched on in this release"


def crash_of(fault: Any, stack: list[str]) -> Crash | None:
    """Combine the Fault that a debugger saw with the Python stack. Either may be missing."""
    if fault:
        return Crash(stack, f"0x{fault.code:08X}", fault.module, f"0x{fault.offset:X}", fault.stack)
    return Crash(stack) if stack else None


def node_placement(log: list[LogLine]) -> dict[str, int]:
    """Return how many nodes each provider got in the last session of a verbose log, which is the model's own."""
    placed: dict[str, int] = {}
    for line in log:
        if match := _PLACEMENT.search(line.text):
            if match[1] in placed or "All nodes" in line.text:
                placed = {}
            placed[match[1]] = int(match[2])
    return placed


def python_stack(log: list[LogLine]) -> list[str]:
    """Return the Python stack that faulthandler printed when the process died."""
    starts = [index for index, line in enumerate(log) if _FATAL.search(line.text)]
    lines = itertools.islice(log, starts[-1] + 1 if starts else len(log), None)
    return [line.text for line in lines if line.source == "python"]
