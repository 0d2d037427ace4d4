"""Save a reply while it streams, so that a kill or a full disk costs less than its last second."""

import asyncio
import threading
from collections.abc import Awaitable, Callable

from engine.base.background import in_thread
from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.chats.conversation import Conversation
from engine.chats.records import Turn

SAVE_INTERVAL_S = 0.3


class Recorder:
    """Feed it the text with `grow` while `run` is awaited."""

    def __init__(self, conversation: Conversation, turn: Turn) -> None:
        self.conversation, self.turn = conversation, turn
        self.problem: str | None = None  # why the end of the reply is not in the store

    def grow(self, text: str, outcome: Outcome | None = None) -> None:
        self.turn.reply += text
        self.turn.outcome = outcome

    async def run(self, ask: Callable[[Case], Awaitable[Outcome]], stop: Callable[[], None]) -> Outcome:
        """The reply is stopped if it cannot be saved: all that came after would be lost with the window."""
        turn, over = self.turn, threading.Event()
        saving = asyncio.ensure_future(in_thread(lambda _: self._keep_saving(over)))
        saving.add_done_callback(lambda _: None if over.is_set() else stop())
        try:
            turn.outcome = outcome = await ask(self.conversation.tree.case(turn))
            over.set()
            await saving
            turn.state = "done" if outcome.status == "ok" and not self.problem else "interrupted"
            await in_thread(lambda _: self._save())
        except BaseException:  # refused, or the app is closing, so there is no later time to save it
            over.set()
            saving.cancel()
            if turn.state == "writing":
                turn.state = "interrupted"
            self._save()
            raise
        if self.problem:
            turn.state = "interrupted"
        return outcome

    def _keep_saving(self, over: threading.Event) -> None:
        """On a thread of its own, so that a busy event loop does not put a save off."""
        saved = self.turn.kept_characters
        while not self.problem and not over.wait(SAVE_INTERVAL_S):
            if len(self.turn.reply) > saved:
                saved = len(self.turn.reply)
                self._save()

    def _save(self) -> None:
        try:
            self.conversation.history.save_turn(self.conversation.chat.id, self.turn.stored())
        except (UserError, OSError) as error:
            self.problem = f"The reply was interrupted, because it could not be saved. {describe(error)}"
