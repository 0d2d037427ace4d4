"""What the engine tells a front end while it works. Listeners are called on the event loop's thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from engine.case import DeviceInUse, LogLine, Outcome


@dataclass(frozen=True)
class Progress:
    label: str
    done: int = 0
    total: int = 0  # 0 when only the elapsed time is known
    unit: Literal["bytes", "tokens", "steps"] = "steps"


@dataclass(frozen=True)
class ProgressEnded:
    """The work that Progress reported is over, one way or another."""


@dataclass(frozen=True)
class ModelLoaded:
    model: str
    device: DeviceInUse
    runtime: str
    pid: int


@dataclass(frozen=True)
class AdapterInUse:
    name: str | None
    as_constants: bool


@dataclass(frozen=True)
class ModelUnloaded:
    pass


@dataclass(frozen=True)
class ReplyGrew:
    text: str  # the new part, always whole characters; empty while one is incomplete
    outcome: Outcome  # the figures so far


@dataclass(frozen=True)
class GpuMemory:
    used_bytes: int
    budget_bytes: int


@dataclass(frozen=True)
class Logged:
    line: LogLine


@dataclass(frozen=True)
class DevicesChanged:
    pass


@dataclass(frozen=True)
class LibraryChanged:
    pass


@dataclass(frozen=True)
class BackgroundFailure:
    """The worker failed while nobody was waiting for a reply."""

    outcome: Outcome


Event = (
    Progress
    | ProgressEnded
    | ModelLoaded
    | AdapterInUse
    | ModelUnloaded
    | ReplyGrew
    | GpuMemory
    | Logged
    | DevicesChanged
    | LibraryChanged
    | BackgroundFailure
)
Listener = Callable[[Event], None]
Reporter = Callable[[Progress], None]
