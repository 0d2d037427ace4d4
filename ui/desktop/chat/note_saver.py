"""Save the drafts, and which chat is open, a moment after they change."""

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer

from engine.chats import Conversation, Draft, History, PendingNotes
from ui.desktop.controller import Controller

_DELAY_MS = 500


class NoteSaver(QObject):
    def __init__(self, controller: Controller, history: History) -> None:
        super().__init__()
        self._controller, self._notes = controller, PendingNotes(history)
        self._delay = QTimer(self, singleShot=True, interval=_DELAY_MS)
        self._delay.timeout.connect(self.save_now)

    async def draft(self, chat_name: str) -> Draft:
        """Return the latest draft of the chat with this `draft_name`, whether or not it is saved yet."""
        return await self._notes.get("draft", chat_name, Draft) or Draft()

    def set_draft(self, chat_name: str, draft: Draft) -> None:
        self._notes.set("draft", chat_name, None if draft == Draft() else draft)
        self._save_soon()

    def set_open_chat(self, conversation: Conversation) -> None:
        self._notes.set("window", "chat", None if conversation.is_temporary else conversation.draft_name or None)
        self._save_soon()

    def set_draft_of(self, conversation: Conversation, draft: Draft) -> None:
        """Change a chat's draft. A chat without a message is not stored yet, so its settings are kept there too."""
        chat = conversation.chat
        settings = chat.settings if not chat.turns and chat.settings != conversation.usual_settings else None
        if not conversation.is_temporary:
            self.set_draft(conversation.draft_name, replace(draft, settings=settings))

    def save_now(self) -> None:
        """Begin saving, unless the history is still keeping the last save waiting."""
        if self._notes.is_flushing:
            self._save_soon()
        else:
            self._controller.spawn(self.flush())

    async def flush(self) -> None:
        """Save all that has changed, and wait for it."""
        self._delay.stop()
        await self._notes.flush()

    def _save_soon(self) -> None:
        if not self._delay.isActive():
            self._delay.start()
