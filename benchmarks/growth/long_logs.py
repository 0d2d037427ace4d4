"""Explain logs of 1.6 MB, or of 16 MB: an ordinary one, and ones that repeat the start of a rule's pattern."""

import time

from benchmarks.growth import Figures
from engine.diagnostics.explain import explain_log

_LINES = {
    "verbose log": "2026-01-02 03:04:05.678 [V:onnxruntime:, session_state.cc:1146] Node placements for Add_17\n",
    "DmlFusedNode": "DmlFusedNode",
    "failing nodes": "Non-zero status code returned while running Add node. Name:'a' Status Message: 0x8007000",
    "zeros": "0",
    "blank lines": "\n",
}


def measure(scale: int) -> Figures:
    explain_log("")  # compiles the rules
    figures = {}
    for name, line in _LINES.items():
        log, started_s = line * (1_600_000 * scale // len(line)), time.perf_counter()
        explain_log(log)
        figures[f"{name}, s"] = time.perf_counter() - started_s
    return figures
