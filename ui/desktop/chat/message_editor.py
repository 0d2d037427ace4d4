"""Change what is already in a chat: edit a reply, delete a reply or a whole turn, or fork the chat from a turn."""

from collections.abc import Awaitable, Callable

from PySide6.QtWidgets import QWidget

from engine.chats import Conversation, Turn
from engine.prompt import split_thinking
from ui.desktop import dialogs
from ui.desktop.chat.open_chat import OpenChat


class MessageEditor:
    def __init__(self, state: OpenChat, turn: Turn, parent: QWidget) -> None:
        self._state, self._turn, self._parent = state, turn, parent

    def ask_for_reply(self) -> None:
        def save(text: str) -> None:
            if text != answer:
                self._change(lambda chat, turn: chat.rewrite(turn, text))

        answer = split_thinking(self._turn.reply, self._turn.began_in_thinking).answer
        hint = "The model will take this for its own reply. The original stays as another version."
        dialogs.ask_long_text(self._parent, "Edit the reply", hint, answer, save)

    def ask_to_delete_reply(self) -> None:
        self._confirm("Delete this reply? Your message stays.", Conversation.delete_reply)

    def ask_to_delete_turn(self) -> None:
        self._confirm("Delete this message and its reply? The messages after it stay.", Conversation.delete_turn)

    def fork(self) -> None:
        async def fork(chat: Conversation, turn: Turn) -> None:
            await self._state.open_now((await chat.fork(turn)).id)

        self._change(fork, may_be_writing=True)

    def _confirm(self, question: str, change: Callable[[Conversation, Turn], Awaitable[None]]) -> None:
        dialogs.confirm(
            self._parent, "Delete", f"{question} This cannot be undone.", "Delete", lambda: self._change(change)
        )

    def _change(self, change: Callable[[Conversation, Turn], Awaitable[None]], *, may_be_writing: bool = False) -> None:
        state = self._state

        async def work() -> None:
            chat = state.conversation  # which is read anew if another process has changed it meanwhile
            if (
                (turn := chat.tree.get(self._turn.id))
                and turn in chat.turns
                and (may_be_writing or not state.is_writing_here)
            ):
                await change(chat, turn)
                if state.draft.editing and not state.conversation.tree.get(state.draft.editing):
                    state.cancel_edit()
                state.changed.emit()
                state.listing_changed.emit()

        state.in_order(work)
