"""Put the progress of a task into words, in the same way for the window and for the terminal."""

import time

from engine.base import Progress, format_bytes, format_duration


class ProgressText:
    """Follows the Progress events of one task after another, and works out the elapsed time and the speed."""

    def __init__(self) -> None:
        self.latest: Progress | None = None
        self._first_done = 0
        self._started_s = 0.0

    def update(self, progress: Progress | None) -> bool:
        """Record the latest progress, or None when the task is over. Return whether a new task has just begun."""
        is_new = progress is not None and (self.latest is None or progress.label != self.latest.label)
        if progress and is_new:
            self._first_done, self._started_s = progress.done, time.monotonic()
        self.latest = progress
        return is_new

    def detail(self) -> str:
        """Return the text to show beside the task's label, such as "12 of 512 tokens · 0.4 s"."""
        progress, elapsed_s = self.latest, time.monotonic() - self._started_s
        if progress is None or not progress.total:
            return f"{elapsed_s:.1f} s"
        if progress.unit == "tokens":
            return f"{progress.done:,} of {progress.total:,} tokens · {elapsed_s:.1f} s"
        if progress.unit == "steps":
            return f"{progress.done / progress.total:.0%} · {elapsed_s:.1f} s"
        text = f"{format_bytes(progress.done)} of {format_bytes(progress.total)}"
        if elapsed_s > 0.5 and (speed := (progress.done - self._first_done) / elapsed_s) > 0:
            text += f" · {format_bytes(speed)}/s · {format_duration((progress.total - progress.done) / speed)} left"
        return text
