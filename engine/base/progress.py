"""How long work says how far it has come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Task = Literal["download", "convert", "load", "prefill", "other"]


@dataclass(frozen=True)
class Progress:
    """One step of a task. `label` is only for showing; code that tells tasks apart reads `task`."""

    label: str
    done: int = 0
    total: int = 0  # 0 when only the elapsed time is known
    unit: Literal["bytes", "tokens", "steps"] = "steps"
    task: Task = "other"
    is_notice: bool = False  # `label` is a sentence for the user to read, which stays after the task has moved on


Reporter = Callable[[Progress], None]
