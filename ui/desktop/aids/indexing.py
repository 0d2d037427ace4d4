"""Keep the collections indexed in the background while the window is open."""

from __future__ import annotations  # so that the index and numpy are imported only once there is a collection

import asyncio
from pathlib import Path

from PySide6.QtCore import QObject, QTimer, Signal

from engine import chats
from engine.base import Progress, UserError, describe, off_loop
from engine.events import Event, LibraryChanged
from ui.desktop.controller import Controller

_FIRST_LOOK_MS, _LOOK_INTERVAL_MS = 3000, 5 * 60 * 1000


class Indexing(QObject):
    changed = Signal()  # which collections there are, or what is known of one
    progressed = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller
        self.collections: list[chats.Collection] = []
        self.summaries: dict[str, chats.Summary] = {}  # these three by the collection's name
        self.progress: dict[str, Progress] = {}
        self.problems: dict[str, str] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self.update_all)
        self._timer.start(_FIRST_LOOK_MS)
        controller.closing.connect(self._timer.stop)
        controller.happened.connect(self._on_event)

    async def read(self) -> None:
        """List the collections again, since a command may have changed them."""
        known = self.collections
        self.collections = await off_loop(chats.Collections(self.controller.service.home).all)
        if self.collections != known:
            self.changed.emit()

    async def add(self, folder: Path) -> chats.Collection:
        """Make a folder a collection, and begin to index it."""
        collection = await (await self._finder()).add(folder)
        await self.read()
        self._begin(collection)
        return collection

    async def remove(self, collection: chats.Collection) -> None:
        if task := self._tasks.pop(collection.name, None):
            task.cancel()
        await (await self._finder()).remove(collection)
        await self.read()

    def update_all(self) -> None:
        """Index what has changed in every collection, which also resumes work that was cut short."""

        async def update() -> None:
            await self.read()
            for collection in self.collections:
                self._begin(collection)

        self._timer.start(_LOOK_INTERVAL_MS)
        self.controller.spawn(update())

    def _begin(self, collection: chats.Collection) -> None:
        if not (task := self._tasks.get(collection.name)) or task.done():
            self._tasks[collection.name] = self.controller.spawn(self._update(collection))

    async def _update(self, collection: chats.Collection) -> None:
        def report(progress: Progress) -> None:
            self.progress[name] = progress
            self.progressed.emit()

        name, finder = collection.name, await self._finder()
        try:
            self.problems[name] = " ".join(await finder.update(collection, self.controller.device, report))
        except (UserError, OSError) as error:
            self.problems[name] = describe(error)
        finally:
            self.progress.pop(name, None)
        self.summaries[name] = await finder.summary(collection)
        self.progressed.emit()
        self.changed.emit()

    async def _finder(self) -> chats.Finder:
        return await off_loop(lambda: self.controller.service.finder)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, LibraryChanged) and self.collections:  # an embedding model may have arrived
            self._timer.start(_FIRST_LOOK_MS)
