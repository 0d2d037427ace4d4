"""Tell a hung worker from a slow one.

The runtime holds the GIL while it computes, so the worker cannot send heartbeats, and it switches Windows' GPU
timeout off. What remains is how long the worker has been silent, and whether it uses the processor meanwhile.
"""

import math
import os
from dataclasses import dataclass

from engine.base.errors import UsageError

TICK_S = 0.5
_WORKING_SHARE = 0.02  # of one core


@dataclass(frozen=True)
class Limits:
    """How long a worker may send nothing before it counts as hung."""

    motionless_s: float  # while it is not using the processor either
    silent_s: float  # whatever it is doing


def limits_for(stage: str, on_gpu: bool) -> Limits:
    """Return the limits for a stage of a run, unless DMLCHAT_HANG_SECONDS overrides them."""
    if override := os.environ.get("DMLCHAT_HANG_SECONDS"):
        try:
            seconds = float(override)
        except ValueError:
            seconds = math.nan
        if not seconds > 0:
            raise UsageError(f"DMLCHAT_HANG_SECONDS is '{override}'. Set it to a number above 0, or unset it.")
        return Limits(seconds, seconds)
    if stage == "decode":
        return Limits(30 if on_gpu else 15, 120)
    if stage in ("adapter", "generator", "prefill", "run"):
        return Limits(180 if on_gpu else 15, 600)  # waiting for a slow GPU takes no processor time
    return Limits(60, 600)  # a virus scanner or a network drive can hold up a load


class Watchdog:
    def __init__(self, limits: Limits, now_s: float) -> None:
        self._limits = limits
        self._checked_at_s = now_s
        self._cpu_s: float | None = None
        self._motionless_s = 0.0
        self.silent_s = 0.0

    def is_hung(self, now_s: float, cpu_s: float) -> bool:
        """Return whether the worker counts as hung. Call it every TICK_S; a longer gap is taken for system sleep."""
        elapsed_s = min(now_s - self._checked_at_s, 2 * TICK_S)
        working = self._cpu_s is not None and cpu_s - self._cpu_s > _WORKING_SHARE * elapsed_s
        self._checked_at_s, self._cpu_s = now_s, cpu_s
        self._motionless_s = 0.0 if working else self._motionless_s + elapsed_s
        self.silent_s += elapsed_s
        return self._motionless_s >= self._limits.motionless_s or self.silent_s >= self._limits.silent_s
