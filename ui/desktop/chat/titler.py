"""Have the model write a title for a chat that lacks one, once the window has been idle for a moment after a reply."""

import asyncio
import contextlib

from PySide6.QtCore import QObject, QTimer

from engine import chats
from engine.base import off_loop
from ui.desktop.chat.actions import ChatActions
from ui.desktop.chat.state import ChatState

IDLE_MS = 2000


class Titler(QObject):
    def __init__(self, state: ChatState, chat_actions: ChatActions) -> None:
        super().__init__(chat_actions)
        self._state, self._chat_actions = state, chat_actions
        self._answered: chats.Conversation | None = None
        self._tried: set[str] = set()  # a model that wrote nothing usable is not asked again
        self._task: asyncio.Task[None] | None = None
        self._idle = QTimer(self, singleShot=True, interval=IDLE_MS)
        self._idle.timeout.connect(self._on_idle)
        state.reply_started.connect(self._on_reply_started)
        state.reply_ended.connect(lambda: self._idle.start())
        state.controller.selection_changed.connect(self._give_way)
        state.controller.closing.connect(self._idle.stop)

    def _on_reply_started(self) -> None:
        self._answered = self._state.writing_in
        self._give_way()

    def _give_way(self) -> None:
        if self._task:
            self._task.cancel()

    def _on_idle(self) -> None:
        controller, chat = self._state.controller, self._answered
        is_wanted = controller.service.settings.values.model_writes_titles and not self._state.is_busy
        is_wanted &= not self._state.rival  # the model that is loaded then is not the one that the user chose
        if is_wanted and chat and chat.chat.id not in self._tried and chats.lacks_title(chat):
            self._task = controller.spawn(self._write(chat))

    async def _write(self, conversation: chats.Conversation) -> None:
        state, before = self._state, conversation.chat
        title = await chats.written_title(state.controller.service.host, conversation)
        self._tried.add(before.id)
        with contextlib.suppress(chats.UnknownChatError):  # it may have been deleted or renamed meanwhile
            if title and (await off_loop(state.history.load, before.id)).title == before.title:
                self._chat_actions.change(before.id, title=title)
