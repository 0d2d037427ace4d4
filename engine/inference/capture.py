"""Read from a worker's log which debug layers were on, where the graph's nodes ran, and where it crashed."""

import itertools
import re

from engine.case import Layer, LayerState, LogLine

LAYER_NAMES = {
    "dml-layer": "DirectML debug layer",
    "d3d12-layer": "Direct3D 12 debug layer",
    "dred": "DRED",
    "debugger": "Debug output",
}
_PLACEMENT = re.compile(r"placed on \[(\w+)\]\. Number of nodes: (\d+)")
_FATAL = re.compile(r"Fatal Python error|Windows fatal exception")


def layers(came_on: dict[str, bool], on_directml: bool, log: list[LogLine]) -> list[Layer]:
    """Return the state of each debug layer. `came_on` lacks a layer if the worker never got to ask for it."""
    heard = {line.source for line in log}

    def state(source: str) -> LayerState:
        if source not in came_on:
            return "not reached" if on_directml else "not used"
        if not came_on[source]:
            return "not available"
        if source in heard:
            return "on, with messages"
        unheard = source == "dml-layer" and not came_on.get("d3d12-layer") and not came_on.get("debugger")
        return "on, but unreadable" if unheard else "on, and silent"

    return [Layer(source, name, state(source)) for source, name in LAYER_NAMES.items()]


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
