"""The server's latest requests, in memory only, for the Server view and the terminal."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from engine.case import Case, Outcome
from engine.diagnostics import Run

KEPT_REQUESTS = 200
State = Literal["waiting", "running", "done", "cancelled", "refused", "failed"]


@dataclass(eq=False)
class Entry:
    """One request. Only a failed one keeps its text, in `run`, so that a report can repeat it."""

    route: str
    arrived_at: float = field(default_factory=time.time)
    state: State = "waiting"
    model: str | None = None
    device: str | None = None
    prompt_tokens: int = 0
    reused_tokens: int = 0
    output_tokens: int = 0
    seconds: float | None = None  # from its arrival to its end
    status: int = 200
    remarks: list[str] = field(default_factory=list)  # its error, and what was corrected on the way
    run: Run | None = None
    _began_s: float = field(default_factory=time.perf_counter)

    def take_figures(self, case: Case, outcome: Outcome, *, is_private: bool) -> None:
        self.device = outcome.device.name if outcome.device else None
        self.reused_tokens, self.output_tokens = outcome.reused_tokens, outcome.output_tokens
        self.remarks += outcome.notices
        if outcome.status != "ok":
            self.run = Run(case=case, outcome=outcome, is_private=is_private)

    def end(self, state: State) -> None:
        self.state, self.seconds = state, time.perf_counter() - self._began_s


class RequestLog:
    """`on_change` is called with an entry when it is listed, begins to run, and ends."""

    def __init__(self, on_change: Callable[[Entry], object] = lambda _: None) -> None:
        self.entries: deque[Entry] = deque(maxlen=KEPT_REQUESTS)  # the oldest first
        self._on_change = on_change

    def show(self, entry: Entry) -> None:
        if entry not in self.entries:
            self.entries.append(entry)
        self._on_change(entry)
