"""The bar that finds a text in the open chat, and steps through its matches."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QFrame, QLineEdit

from engine.base import off_loop
from engine.chats import QUERY_LIMIT_CHARACTERS, Turn, find_hits
from ui.desktop.chat.state import ChatState
from ui.desktop.chat.transcript import Transcript
from ui.desktop.widgets import IconButton, Label, announce, row

if TYPE_CHECKING:
    from ui.desktop.chat.turn_view import TurnView

_DELAY_MS = 150
_MOST_IN_A_TURN = 1000


class FindBar(QFrame):
    def __init__(self, state: ChatState, transcript: Transcript) -> None:
        super().__init__()
        self.setObjectName("chatHeader")
        self._state, self._transcript = state, transcript
        self._hits: list[tuple[Turn, int]] = []  # each match as its turn, and its number in that turn
        self._at = 0
        self._finding: asyncio.Task[None] | None = None
        self.field = QLineEdit(placeholderText="Find in this chat", maxLength=QUERY_LIMIT_CHARACTERS)
        self.field.setAccessibleName("Find in this chat")
        self.count = Label(role="small")
        self.previous = IconButton("Previous match", "chevron-up", lambda: self.step(-1))
        self.next = IconButton("Next match", "chevron-down", lambda: self.step(1))
        close = IconButton("Close the search", "close", self.dismiss)
        self.setLayout(row(self.field, self.count, self.previous, self.next, close, spacing=6, margins=(16, 6, 12, 6)))
        self._delay = QTimer(self, singleShot=True, interval=_DELAY_MS)
        self._delay.timeout.connect(self._find)
        self.field.textChanged.connect(lambda: self._delay.start())
        transcript.view_built.connect(
            lambda _, view: self.isVisible() and view.highlight(self.field.text(), is_phrase=True)
        )
        state.opened.connect(self.dismiss)
        state.changed.connect(lambda: self._find(moves=False) if self.isVisible() else None)
        self.hide()

    def begin(self) -> None:
        self.show()
        self.field.setFocus()
        self.field.selectAll()
        self._find()

    def dismiss(self) -> None:
        if not self.isHidden():
            self.hide()
            self._delay.stop()
            self._mark("")

    def step(self, by: int) -> None:
        if self._hits:
            self._at = (self._at + by) % len(self._hits)
            self._show(moves=True)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            event.ignore()
        elif self._delay.isActive():
            self._find()
        else:
            self.step(-1 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1)

    def _find(self, *, moves: bool = True) -> None:
        def matches() -> list[tuple[Turn, int]]:
            texts = ("\0".join([turn.prompt, *(each.said for each in turn.rounds), turn.reply]) for turn in turns)
            counts = (len(find_hits(query, text, _MOST_IN_A_TURN, is_phrase=True)) for text in texts)
            return [(turn, number) for turn, count in zip(turns, counts, strict=True) for number in range(count)]

        async def find() -> None:
            self._hits = await off_loop(matches)
            self._at = 0 if moves else min(self._at, max(0, len(self._hits) - 1))
            if self.isVisible():
                self._show(moves=moves)

        self._delay.stop()
        query, turns = self.field.text(), list(self._state.conversation.turns)
        self._finding = self._state.controller.spawn_instead(self._finding, find())

    def _show(self, *, moves: bool) -> None:
        query = self.field.text()
        self.count.setText(f"{self._at + 1:,} of {len(self._hits):,}" if self._hits else query.strip() and "No match")
        for button in self.previous, self.next:
            button.setEnabled(bool(self._hits))
        if moves:
            announce(self, self.count.text())
            self._mark(query)
            for turn, number in self._hits[self._at : self._at + 1]:
                if turn in self._state.conversation.turns:
                    self._transcript.reveal(turn, partial(_show_match, query, number))

    def _mark(self, query: str) -> None:
        for view in self._transcript.views.values():
            view.highlight(query, is_phrase=True)


def _show_match(query: str, number: int, view: "TurnView") -> int:
    return view.highlight(query, is_phrase=True, current=number)
