"""Limit how often the lab resets a GPU, because Windows itself crashes after five resets in a minute."""

import asyncio
import math
import time
from pathlib import Path

from engine.base.errors import UserError
from engine.events import Progress, Reporter

SPACING_S = 30.0
MOST_RESETS = 3  # in one job


class TooManyResetsError(UserError):
    """This job has reset the GPU as often as it may, and must not run on it again."""


class ResetLimiter:
    """Enforces a pause after each GPU reset, and a cap on the resets in one job.

    The time of the last reset is kept as a file's timestamp, so that the next command, or another window, waits too.
    """

    def __init__(self, home: Path, report: Reporter) -> None:
        self._marker, self._report = home / "last-gpu-reset", report
        self._resets = 0

    def count(self) -> None:
        """Record that a run has just hung or reset the GPU."""
        self._resets += 1
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    async def admit(self) -> None:
        """Wait for the GPU to recover from any recent reset, or raise at the cap. Call it before each GPU run."""
        if self._resets >= MOST_RESETS:
            raise TooManyResetsError(
                f"The GPU hung or was reset {MOST_RESETS} times in this job, and more could crash the system. "
                "Wait a few minutes, then go on with fewer runs, or on the CPU."
            )
        while self._marker.exists() and abs(since_s := time.time() - self._marker.stat().st_mtime) < SPACING_S:
            left_s = SPACING_S - since_s
            self._report(Progress(f"Letting the GPU recover from a reset: {math.ceil(left_s)} s"))
            await asyncio.sleep(min(1.0, left_s))
