"""The panel that lists the saved chats, grouped by folder and by date, or the results of a search among them."""

import asyncio
import datetime
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from PySide6.QtCore import QPoint, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import (
    QFrame,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QSizePolicy,
    QToolButton,
)

from engine.base import off_loop
from engine.chats import QUERY_LIMIT_CHARACTERS, ChatEntry, group_of
from ui.desktop.chat.actions import ChatActions
from ui.desktop.chat.history_rows import IS_OPEN, ChatItem, FolderItem, RowPainter, heading_item
from ui.desktop.chat.state import ChatState
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, IconButton, Label, column, pop_up, row

_BATCH = 60  # how many chats are read at a time, as the list is scrolled
_SEARCH_DELAY_MS = 120


class _Listing(NamedTuple):
    entries: list[ChatEntry]  # the results of a search, or else the chats that are pinned or in no folder
    folders: dict[str, int]
    unfolded: dict[str, list[ChatEntry]]
    has_trash: bool = False


class HistoryPanel(QFrame):
    chosen = Signal(object, str)  # the ChatEntry to open, and the text in the search box

    def __init__(self, state: ChatState, chat_actions: ChatActions, on_new_chat: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("history")
        self._state, self._chat_actions = state, chat_actions
        self._listing, self._unfolded = _Listing([], {}, {}), set[str]()
        self._limit, self._today = _BATCH, datetime.date.today()
        self._reading: asyncio.Task[None] | None = None
        self.new_chat = Button("New chat", on_new_chat, "plus")
        self.new_chat.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.search = QLineEdit(
            placeholderText="Search chats", clearButtonEnabled=True, maxLength=QUERY_LIMIT_CHARACTERS
        )
        self.search.setAccessibleName("Search chats")
        for clear_button in self.search.findChildren(QToolButton):
            clear_button.setAccessibleName("Clear the search")
        self.list, self._empty = QListWidget(), Label(role="small", wrap=True)
        self.list.setAccessibleName("Chats")
        self.list.setItemDelegate(RowPainter(self.list))
        self.list.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.list.setMouseTracking(True)
        self._empty.setIndent(8)
        self.temporary = IconButton("New temporary chat, which is never saved", "incognito", state.open_temporary)
        self.trash = Button("Trash", chat_actions.show_trash, "trash-can-outline", "flat")
        top = row(self.new_chat, self.temporary, spacing=4)
        self.setLayout(column(top, self.search, self._empty, self.list, self.trash, margins=(10, 10, 10, 6)))
        self.trash.hide()
        self._delay = QTimer(self, singleShot=True, interval=_SEARCH_DELAY_MS)
        self._delay.timeout.connect(self._on_search_changed)
        self.search.textChanged.connect(lambda: self._delay.start())
        self.list.itemClicked.connect(self._on_chosen)
        self.list.customContextMenuRequested.connect(self._on_menu_requested)
        self.list.verticalScrollBar().valueChanged.connect(self._on_scrolled)
        state.listing_changed.connect(self._refresh)
        state.opened.connect(self._mark_open_chat)
        chat_actions.moved.connect(self._unfolded.add)
        theme().changed.connect(self._fit)
        self._fit()

    @property
    def entries(self) -> list[ChatEntry]:
        return self._listing.entries

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Handle the keys that the search box and the list have passed on."""
        key, item = event.key(), self.list.currentItem()
        is_enter = key in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        if self.search.hasFocus() and (is_enter or key == Qt.Key.Key_Down):
            self._state.controller.spawn(self._go_to_first_result(opens=is_enter))
        elif is_enter and self.list.hasFocus():
            self._on_chosen(item)
        elif not isinstance(item, ChatItem) or not self.list.hasFocus():
            event.ignore()
        elif key == Qt.Key.Key_F2:
            self._chat_actions.ask_to_rename(item.entry)
        elif key == Qt.Key.Key_Delete:
            self._chat_actions.delete(item.entry.id)
        else:
            event.ignore()

    async def listed(self) -> None:
        """Wait until the latest reading of the history has finished, and the list shows its result."""
        while self._reading and not self._reading.done():
            await asyncio.wait([self._reading])

    async def _go_to_first_result(self, *, opens: bool) -> None:
        if self._delay.isActive():
            self._on_search_changed()
        await self.listed()
        for item in self._items()[:1]:
            if opens:
                self._on_chosen(item)
            else:
                self.list.setCurrentItem(item)
                self.list.setFocus()

    def _refresh(self) -> None:
        history = self._state.history
        query = self.search.text().strip()
        limit = self._limit
        unfolded = {*self._unfolded}

        def listing() -> _Listing:
            folders = history.folders()
            if query:
                return _Listing(history.search(query, limit), folders, {})
            inside = {name: history.entries(folder=name) for name in folders if name in unfolded}
            return _Listing(history.entries(limit, ""), folders, inside, bool(history.trashed()))

        async def read() -> None:
            self._show(await off_loop(listing), query)

        self._reading = self._state.controller.spawn_instead(self._reading, read())

    def _show(self, listing: _Listing, query: str) -> None:
        """Show these chats. If they only extend those that are shown, the list keeps its place."""
        today, before, self._listing = datetime.date.today(), self._listing, listing
        self._empty.setText("No chat matches the search." if query else "Your chats will be listed here.")
        self._empty.setVisible(not listing.entries and bool(query or not listing.folders))
        self.trash.setVisible(listing.has_trash)
        self._chat_actions.folders = listing.folders
        current, scrolled = self.list.currentRow(), self.list.verticalScrollBar().value()
        is_extended = (
            listing._replace(entries=listing.entries[: len(before.entries)]) == before and today == self._today
        )
        kept = self.list.count() if is_extended and not all(each.pinned for each in before.entries) else 0
        self._today = today
        if not kept:
            self.list.clear()
        for item in list(map(ChatItem, listing.entries) if query else _grouped(listing, today))[kept:]:
            self.list.addItem(item)
        if not kept:
            self.list.setCurrentRow(min(current, self.list.count() - 1))
            self.list.doItemsLayout()
            self.list.verticalScrollBar().setValue(scrolled)
        self._mark_open_chat()

    def _mark_open_chat(self) -> None:
        for item in self._items():
            item.setData(IS_OPEN, is_open := item.entry.id == self._state.conversation.chat.id)
            if is_open and not self.list.hasFocus():
                self.list.setAutoScroll(False)
                self.list.setCurrentItem(item)
                self.list.setAutoScroll(True)

    def _items(self) -> list[ChatItem]:
        return [item for item in map(self.list.item, range(self.list.count())) if isinstance(item, ChatItem)]

    def _fit(self) -> None:
        self.setFixedWidth(theme().widened(232))

    def _on_search_changed(self) -> None:
        self._delay.stop()
        self._limit, self._listing = _BATCH, _Listing([], {}, {})
        self.list.clear()
        self._refresh()
        self.list.scrollToTop()

    def _on_scrolled(self, value: int) -> None:
        if 0 < value == self.list.verticalScrollBar().maximum() and len(self.entries) == self._limit:
            self._limit += _BATCH
            self._refresh()

    def _on_chosen(self, item: QListWidgetItem) -> None:
        if isinstance(item, ChatItem):
            self.chosen.emit(item.entry, self.search.text())
        elif isinstance(item, FolderItem):
            self._unfolded ^= {item.name}
            self._refresh()

    def _on_menu_requested(self, point: QPoint) -> None:
        item, actions = self.list.itemAt(point), self._chat_actions
        if isinstance(item, FolderItem):
            fill = partial(actions.fill_folder_menu, item.name)
        else:
            fill = partial(actions.fill_menu, item.entry if isinstance(item, ChatItem) else None)
        pop_up(self, self.list.viewport().mapToGlobal(point), fill)


def _grouped(listing: _Listing, today: datetime.date) -> Iterator[QListWidgetItem]:
    """Yield the rows: the pinned chats, then the folders, and then the other chats by date."""

    def under_headings(entries: Iterator[ChatEntry]) -> Iterator[QListWidgetItem]:
        for heading, group in itertools.groupby(entries, lambda entry: group_of(entry, today)):
            yield heading_item(heading)
            yield from map(ChatItem, group)

    yield from under_headings(entry for entry in listing.entries if entry.pinned)
    if listing.folders:
        yield heading_item("Folders")
    for name, count in listing.folders.items():
        yield FolderItem(name, count, is_unfolded=name in listing.unfolded)
        yield from (ChatItem(entry, is_in_folder=True) for entry in listing.unfolded.get(name, ()))
    yield from under_headings(entry for entry in listing.entries if not entry.pinned)
