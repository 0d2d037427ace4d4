"""What the dialogs for collections and for tool servers share: a scrolling list of cards, and a line for problems."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from PySide6.QtWidgets import QDialog, QWidget

from engine.base import UserError, describe
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, MessageLabel, Scrolling, column, frame, refill, row


class ListDialog(QDialog):
    def __init__(self, controller: Controller, parent: QWidget, title: str, about: str, *buttons: Button) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.controller, self._cards = controller, column()
        self.message = MessageLabel()
        self._tasks: list[asyncio.Task[None]] = []
        content = column(
            Label(about, "muted", wrap=True), self.message, self._cards, None, spacing=12, margins=(0, 0, 4, 0)
        )
        last_row = row(*buttons, None, Button("Close", self.accept))
        self.setLayout(column(Scrolling(frame(content)), last_row, spacing=12, margins=18))
        self.resize(theme().widened(660), 480)
        self.finished.connect(lambda: [task.cancel() for task in self._tasks])  # they must not touch a deleted dialog

    def show_cards(self, cards: Sequence[QWidget]) -> None:
        refill(self._cards, cards)

    def begin(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work`, and say in the dialog why it failed, if it does."""

        async def run() -> None:
            try:
                await work()
            except (UserError, OSError) as error:
                self.message.say(describe(error))

        self._tasks.append(self.controller.spawn(run()))
