"""Read the files that the user attaches, in the background, and keep track of the message that each belongs to."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from engine.base import UserError, describe, off_loop
from engine.chats import Conversation
from engine.prompt import Attachment, require_few
from ui.desktop.controller import Controller

Reader = Callable[[Path], Attachment]


@dataclass(eq=False)
class Reading:
    """Files that were attached together and are being read, one after another."""

    unread: list[Path]  # a file leaves this list once it has been read, so a refused one stays
    conversation: Conversation | None  # None until the window has opened its first chat
    claimed: list[Attachment] | None = None  # where the files go instead of the draft, once their message is sent
    task: asyncio.Task[None] | None = None


class LateFiles:
    """The files that were still being read when their message was sent."""

    def __init__(self, readings: list[Reading]) -> None:
        self._readings = readings
        self.read: list[Attachment] = []

    def claim(self) -> None:
        """Have these files collect in `read`, and not in the chat's next draft."""
        for reading in self._readings:
            reading.claimed = self.read

    async def wait(self, stop: asyncio.Event) -> list[Path]:
        """Wait until the readings end or `stop` is set, and return the files that are missing.

        A file that is read after that goes into the draft again.
        """
        if tasks := [reading.task for reading in self._readings if reading.task]:
            ends = asyncio.ensure_future(asyncio.wait(tasks)), asyncio.ensure_future(stop.wait())
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for end in ends:
                    end.cancel()
                for reading in self._readings:
                    reading.claimed = None
        return [path for reading in self._readings for path in reading.unread]


class Attaching(QObject):
    changed = Signal()  # a reading has begun, advanced or ended

    def __init__(self, controller: Controller, deliver: Callable[[Reading, Attachment], Awaitable[None]]) -> None:
        """`deliver` is given each file once it has been read."""
        super().__init__()
        self._controller, self._deliver = controller, deliver
        self.readings: list[Reading] = []

    def for_draft_of(self, conversation: Conversation) -> list[Reading]:
        """Return the readings whose files will go into this chat's draft."""
        name = conversation.draft_name
        return [r for r in self.readings if r.claimed is None and (r.conversation or conversation).draft_name == name]

    def begin(
        self, paths: Sequence[Path], conversation: Conversation | None, already_attached: int, read: Reader
    ) -> None:
        def on_done(_: object) -> None:
            self.readings.remove(reading)
            self.changed.emit()

        with self._controller.reporting():
            require_few(already_attached + len(paths))
            self.readings.append(reading := Reading(list(paths), conversation))
            reading.task = self._controller.spawn(self._read(reading, read))
            reading.task.add_done_callback(on_done)
            self.changed.emit()

    def cancel(self) -> None:
        for task in [reading.task for reading in self.readings if reading.task]:
            task.cancel()

    async def _read(self, reading: Reading, read: Reader) -> None:
        for path in list(reading.unread):
            try:
                await self._deliver(reading, await off_loop(read, path))
            except (UserError, OSError) as error:
                self._controller.problem.emit(describe(error))
            else:
                reading.unread.remove(path)
                self.changed.emit()
