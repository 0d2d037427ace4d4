"""Space and cap the runs that reset a GPU. Windows stops altogether after five resets in a minute."""

import asyncio
import math
import time
from pathlib import Path

from engine.base.errors import UserError
from engine.events import Progress, Reporter

SPACING_S = 30.0
MOST_RESETS = 3  # in one job


class TooManyResetsError(UserError):
    pass


class ResetLimiter:
    """The time of the last reset is a file's, so that the next command, or another window, waits too."""

    def __init__(self, home: Path, report: Reporter) -> None:
        self._marker, self._report = home / "last-gpu-reset", report
        self._resets = 0

    def count(self) -> None:
        self._resets += 1
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    async def admit(self) -> None:
        """Call before each run on a GPU."""
        if self._resets >= MOST_RESETS:
            raise TooManyResetsError(
                f"The GPU hung or was reset {MOST_RESETS} times in this job, and more could crash the system. "
                "Wait a few minutes, then go on with fewer runs, or on the CPU."
            )
        while self._marker.exists() and abs(since_s := time.time() - self._marker.stat().st_mtime) < SPACING_S:
            left_s = SPACING_S - since_s
            self._report(Progress(f"Letting the GPU recover from a reset: {math.ceil(left_s)} s"))
            await asyncio.sleep(min(1.0, left_s))
