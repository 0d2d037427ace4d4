"""Save drafts and other notes a moment after they change, so that typing never waits for the disk."""

import asyncio
from typing import TypeVar, cast

from engine.base.background import off_loop
from engine.chats.store import History, NoteKind

T = TypeVar("T")


class PendingNotes:
    """Holds each changed note until `flush` has saved it, which on a full disk may be never."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._unsaved: dict[tuple[NoteKind, str], object] = {}
        self._flushing = asyncio.Lock()

    def set(self, kind: NoteKind, name: str, value: object) -> None:
        """Change a note, or remove it if `value` is None."""
        self._unsaved[kind, name] = value

    async def get(self, kind: NoteKind, name: str, shape: type[T]) -> T | None:
        """Return a note's latest value, saved or not."""
        if (kind, name) in self._unsaved:
            return cast("T | None", self._unsaved[kind, name])
        return await off_loop(self._history.note, kind, name, shape)

    async def flush(self) -> None:
        """Save the changed notes. If one cannot be saved, the error is raised, and it is tried again next time."""
        async with self._flushing:
            for key, value in list(self._unsaved.items()):
                await off_loop(self._history.set_note, *key, value)
                if self._unsaved.get(key) is value:  # otherwise it has changed again meanwhile
                    del self._unsaved[key]

    @property
    def is_flushing(self) -> bool:
        return self._flushing.locked()
