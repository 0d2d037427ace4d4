"""The panel that lists the saved chats, grouped by date, or the results of a search among them."""

import asyncio
import datetime
from collections.abc import Callable

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPoint, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QColor, QFont, QFontMetrics, QKeyEvent, QPainter
from PySide6.QtWidgets import (
    QFrame,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QToolButton,
)

from engine.base import off_loop
from engine.chats import QUERY_LIMIT_CHARACTERS, ChatEntry, group_of
from ui.desktop.chat.actions import ChatActions
from ui.desktop.chat.state import ChatState
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, column, pop_up

_BATCH = 60  # how many chats are read at a time, as the list is scrolled
_SEARCH_DELAY_MS = 120
_EXCERPT = Qt.ItemDataRole.AccessibleDescriptionRole
_IS_OPEN = Qt.ItemDataRole.UserRole
Index = QModelIndex | QPersistentModelIndex


class _Rows(QStyledItemDelegate):
    """Paints a row of the list: a date heading, or a chat's title with the excerpt that a search found.

    The open chat is bold as well as coloured, so that it does not stand out by colour alone.
    """

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(1, option.fontMetrics.height() * (2 if index.data(_EXCERPT) else 1) + 14)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        colours, state, box = theme().colours, option.state, option.rect.adjusted(1, 1, -1, -1)
        is_heading, is_open = not index.flags() & Qt.ItemFlag.ItemIsEnabled, index.data(_IS_OPEN)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QColor(colours.accent) if state & QStyle.StateFlag.State_HasFocus else Qt.PenStyle.NoPen)
        if is_open or (state & QStyle.StateFlag.State_MouseOver and not is_heading):
            painter.setBrush(QColor(colours.accent_soft if is_open else colours.bubble))
        painter.drawRoundedRect(box, 7, 7)
        box.adjust(8, 9 if is_heading else 6, -6, 0)
        for text, is_small in (index.data(), is_heading), (index.data(_EXCERPT) or "", True):
            font = QFont(option.font)
            font.setPointSizeF(font.pointSizeF() * (0.86 if is_small else 0.96))
            font.setWeight(QFont.Weight.DemiBold if is_heading or (is_open and not is_small) else QFont.Weight.Normal)
            painter.setFont(font)
            painter.setPen(QColor(colours.muted if is_small else colours.text))
            painter.drawText(box, 0, QFontMetrics(font).elidedText(text, Qt.TextElideMode.ElideRight, box.width()))
            box.adjust(0, option.fontMetrics.height(), 0, 0)
        painter.restore()


class _Item(QListWidgetItem):
    def __init__(self, entry: ChatEntry) -> None:
        super().__init__(entry.title)
        self.entry = entry
        self.setData(_EXCERPT, entry.excerpt)


class HistoryPanel(QFrame):
    chosen = Signal(object, str)  # the ChatEntry to open, and the text in the search box

    def __init__(self, state: ChatState, chat_actions: ChatActions, on_new_chat: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("history")
        self._state, self._chat_actions = state, chat_actions
        self.entries: list[ChatEntry] = []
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
        self.list.setItemDelegate(_Rows(self.list))
        self.list.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.list.setMouseTracking(True)
        self._empty.setIndent(8)
        self.setLayout(column(self.new_chat, self.search, self._empty, self.list, margins=(10, 10, 10, 0)))
        self._delay = QTimer(self, singleShot=True, interval=_SEARCH_DELAY_MS)
        self._delay.timeout.connect(self._on_search_changed)
        self.search.textChanged.connect(lambda: self._delay.start())
        self.list.itemClicked.connect(self._on_chosen)
        self.list.customContextMenuRequested.connect(self._on_menu_requested)
        self.list.verticalScrollBar().valueChanged.connect(self._on_scrolled)
        state.listing_changed.connect(self._refresh)
        state.opened.connect(self._mark_open_chat)
        theme().changed.connect(self._fit)
        self._fit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Handle the keys that the search box and the list have passed on."""
        key, item = event.key(), self.list.currentItem()
        is_enter = key in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        if self.search.hasFocus() and (is_enter or key == Qt.Key.Key_Down):
            self._state.controller.spawn(self._go_to_first_result(opens=is_enter))
        elif not isinstance(item, _Item) or not self.list.hasFocus():
            event.ignore()
        elif is_enter:
            self._on_chosen(item)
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
        async def read() -> None:
            history, query = self._state.history, self.search.text().strip()
            reading = off_loop(history.search, query, self._limit) if query else off_loop(history.entries, self._limit)
            self._show(await reading, query)

        self._reading = self._state.controller.spawn_instead(self._reading, read())

    def _show(self, entries: list[ChatEntry], query: str) -> None:
        """Show these chats. If they only extend those that are shown, the list keeps its place."""
        today = datetime.date.today()
        self._empty.setText("No chat matches the search." if query else "Your chats will be listed here.")
        self._empty.setVisible(not entries)
        row, scrolled = self.list.currentRow(), self.list.verticalScrollBar().value()
        kept = len(self.entries) if entries[: len(self.entries)] == self.entries and today == self._today else 0
        self.entries, self._today = entries, today
        if not kept:
            self.list.clear()
        group = group_of(entries[kept - 1], today) if kept else ""
        for entry in entries[kept:]:
            if not query and group != group_of(entry, today):
                group = group_of(entry, today)
                heading = QListWidgetItem(group, self.list)
                heading.setFlags(Qt.ItemFlag.NoItemFlags)
            self.list.addItem(_Item(entry))
        if not kept:
            self.list.setCurrentRow(min(row, self.list.count() - 1))
            self.list.doItemsLayout()
            self.list.verticalScrollBar().setValue(scrolled)
        self._mark_open_chat()

    def _mark_open_chat(self) -> None:
        for item in self._items():
            item.setData(_IS_OPEN, is_open := item.entry.id == self._state.conversation.chat.id)
            if is_open and not self.list.hasFocus():
                self.list.setAutoScroll(False)
                self.list.setCurrentItem(item)
                self.list.setAutoScroll(True)

    def _items(self) -> list[_Item]:
        return [item for item in map(self.list.item, range(self.list.count())) if isinstance(item, _Item)]

    def _fit(self) -> None:
        self.setFixedWidth(theme().widened(232))

    def _on_search_changed(self) -> None:
        self._delay.stop()
        self._limit, self.entries = _BATCH, []
        self.list.clear()
        self._refresh()
        self.list.scrollToTop()

    def _on_scrolled(self, value: int) -> None:
        if 0 < value == self.list.verticalScrollBar().maximum() and len(self.entries) == self._limit:
            self._limit += _BATCH
            self._refresh()

    def _on_chosen(self, item: QListWidgetItem) -> None:
        if isinstance(item, _Item):
            self.chosen.emit(item.entry, self.search.text())

    def _on_menu_requested(self, point: QPoint) -> None:
        entry = item.entry if isinstance(item := self.list.itemAt(point), _Item) else None
        pop_up(self, self.list.viewport().mapToGlobal(point), lambda menu: self._chat_actions.fill_menu(entry, menu))
