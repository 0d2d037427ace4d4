"""Get the reply to a turn from the model host, and save it in the history while it streams.

The window and `dmlchat chat` both use this, so a kill or a full disk costs at most a reply's last second.
"""

import asyncio
import threading
from collections.abc import Callable

from engine.base.background import off_loop
from engine.base.errors import UserError, describe
from engine.case import Outcome
from engine.chats.answerer import Aids, Answerer, Change
from engine.chats.conversation import Conversation
from engine.chats.records import Turn
from engine.inference.host import ModelHost

SAVE_INTERVAL_S = 0.3


class Responder:
    """Writes the reply of a turn that was just added to a conversation. The turn holds the text as it grows."""

    def __init__(
        self, host: ModelHost, conversation: Conversation, turn: Turn, aids: Aids | None = None, *, force: bool = False
    ) -> None:
        """Without `aids`, nothing is searched and no tool is offered. `force` overrides the check's warnings."""
        self.conversation, self.turn = conversation, turn
        self.problem: str | None = None  # why the end of the reply is not in the history
        tree, settings, is_private = conversation.tree, conversation.chat.settings, conversation.is_temporary
        self.answerer = Answerer(host, tree, turn, settings, aids, force=force, is_private=is_private)

    def cancel(self) -> None:
        """Stop the reply. `run` then returns with the text so far, which is saved."""
        self.answerer.cancel()

    async def run(self, on_change: Callable[[Change], object] = lambda _: None) -> Outcome:
        """Pass each change to `on_change`, and return the Outcome once the finished turn is saved.

        A reply that cannot be saved is stopped, as all that followed would be lost with the process; `problem` then
        says why. If the Case is refused before it runs, its turn is taken out of the chat and the UserError is raised.
        """
        try:
            return await self._write(on_change)
        except (UserError, OSError):
            if len(self.turn.reply) == self.turn.kept_characters:
                await self.conversation.take_back(self.turn)
            raise

    async def _write(self, on_change: Callable[[Change], object]) -> Outcome:
        is_over, ended_well = threading.Event(), False
        saving = asyncio.ensure_future(off_loop(self._keep_saving, is_over, self._progress()))
        saving.add_done_callback(lambda _: None if is_over.is_set() else self.cancel())
        try:
            outcome = await self.answerer.run(on_change)
            ended_well = outcome.status == "ok"
        finally:  # also when the app is closing, as there is no later time to save
            is_over.set()
            finishing = asyncio.ensure_future(self._finish(saving, ended_well))
            try:
                await asyncio.shield(finishing)
            finally:
                await finishing
        return outcome

    async def _finish(self, saving: asyncio.Future[None], ended_well: bool) -> None:
        await saving
        self.turn.state = "done" if ended_well and not self.problem else "interrupted"
        await off_loop(self._save)
        if self.problem:
            self.turn.state = "interrupted"

    def _keep_saving(self, is_over: threading.Event, saved: object) -> None:
        """Save the turn at intervals. This has a thread of its own, so that a busy event loop delays no save."""
        while not self.problem and not is_over.wait(SAVE_INTERVAL_S):
            if saved != (saved := self._progress()):
                self._save()

    def _progress(self) -> object:
        return len(self.turn.reply), [call.state for call in self.turn.calls]

    def _save(self) -> None:
        try:
            self.conversation.history.save_turn(self.conversation.chat.id, self.turn.stored())
        except (UserError, OSError) as error:
            self.problem = f"The reply was interrupted, because it could not be saved. {describe(error)}"
