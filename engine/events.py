"""What the engine tells its listener while it works. The listener is called on the event loop's thread.

These events were released with `engine.service.Service`, so their names and fields stay.
"""

from collections.abc import Callable
from dataclasses import dataclass

from engine.base.progress import Progress as Progress
from engine.base.progress import Reporter as Reporter
from engine.case import DeviceInUse, LogLine, Outcome
from engine.shared_types import BackendName


@dataclass(frozen=True)
class ProgressEnded:
    """The task that Progress reported is over, whether it finished, failed or was stopped."""


@dataclass(frozen=True)
class Idle(ProgressEnded):
    """The name under which ProgressEnded was released. A Service's listener gets this class, which is both."""


@dataclass(frozen=True)
class ModelLoaded:
    """A worker has loaded a model. `device` is what it was seen to use, and `pid` is its process id."""

    model: str
    device: DeviceInUse
    runtime: str
    pid: int
    backend: BackendName = "genai"
    backend_reason: str = ""


@dataclass(frozen=True)
class AdapterInUse:
    """The replies that follow use this LoRA adapter, or none."""

    name: str | None
    as_constants: bool  # it is built into the graph, so another adapter needs the model to load again


@dataclass(frozen=True)
class ModelUnloaded:
    """The worker that held the model has ended."""


@dataclass(frozen=True)
class ReplyGrew:
    """The model wrote a token, for whichever caller's reply is running."""

    text: str  # the new text, in whole characters; empty while a character is incomplete
    outcome: Outcome  # the reply and its figures so far


@dataclass(frozen=True)
class GpuMemory:
    """How much video memory the worker uses, and how much the system allows it."""

    used_bytes: int
    budget_bytes: int


@dataclass(frozen=True)
class Logged:
    """A line was added to the worker's log."""

    line: LogLine


@dataclass(frozen=True)
class DevicesChanged:
    """A GPU came or went, or "auto" now means another device."""


@dataclass(frozen=True)
class LibraryChanged:
    """A model or a LoRA adapter was added, removed or moved."""


@dataclass(frozen=True)
class BackgroundFailure:
    """A model failed to load, or its worker died, while nobody was waiting for a reply."""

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
