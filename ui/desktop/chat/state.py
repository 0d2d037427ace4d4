"""What the chat's widgets share: the open chat, and the ways of asking for a reply in it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace
from PySide6.QtCore import Signal

from engine.base import UserError, describe
from engine.chats import Approval, Change, Conversation, Draft, Responder, ToolUse, Turn, TurnChanged, TurnRequest
from engine.inference import TextDelta
from ui.desktop.chat.attaching import LateFiles
from ui.desktop.chat.open_chat import OpenChat
from ui.desktop.controller import Controller

AddTurn = Callable[[Conversation, TurnRequest], Awaitable[Turn]]
_Add = Callable[[Conversation], Awaitable[Turn]]


class Contender(NamedTuple):
    """A model, with the device and the LoRA adapter that it is to answer with."""

    model: str
    device: str
    adapter: str | None


class ChatState(OpenChat):
    reply_started = Signal(object, object)  # the Turn, and the version to show beside it or None
    refused = Signal(str)  # why a message was not sent, or another reply not begun
    reply_grew = Signal(str)
    reply_ended = Signal(object)  # the Turn
    turn_changed = Signal()  # the sources or the tool calls of the reply under way

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.rival: Contender | None = None  # a second model that answers each message too, for a comparison
        self.awaiting_approval: ToolUse | None = None
        self._approval: asyncio.Future[Approval] | None = None

    @property
    def can_ask(self) -> bool:
        return self.why_not_ask is None

    @property
    def why_not_ask(self) -> str | None:
        """The reason why no reply can be asked for at the moment, in words for the user."""
        if self.awaiting_approval:
            where = "" if self.is_writing_here else " in another chat"
            return f"A tool call is waiting for your answer{where}. Allow or decline it, or press Esc."
        if self.is_busy and not self.writing_in:
            return "Your last message is still being sent. Wait for it, or press Esc."
        if self.is_busy:
            where = "" if self.is_writing_here else " in another chat"
            return f"A reply is still being written{where}. Wait, or press Esc to stop it."
        if self.controller.model:
            return None
        if self.controller.models:
            return "Choose a model at the top of the window first."
        if self.controller.is_transferring:
            return "The model is not ready yet. Send this again when it is."
        return "You need a model first. Get one under Models, at the left."

    def send(self) -> None:
        """Send the draft. If some of its files are still being read, the message waits for them."""
        draft, readings = self.draft, self.attaching.for_draft_of(self.conversation)
        late = LateFiles(readings)

        def add(chat: Conversation, request: TurnRequest) -> Awaitable[Turn]:
            files = draft.joined(Draft(attachments=tuple(late.read))).attachments
            return chat.send(draft.text.strip("\n").rstrip(), files, request, chat.tree.get(draft.editing))

        if draft.is_blank and not readings and self.can_ask:
            self.refused.emit("Type a message first.")
        elif self._ask(add, draft, files=late):
            late.claim()
            self.attaching.changed.emit()
            self.set_draft(draft.aside or Draft())

    def regenerate(self, turn: Turn) -> None:
        self._ask(lambda chat, request: chat.regenerate(turn, request))

    def regenerate_with(self, turn: Turn, model: str, device: str, adapter: str | None) -> None:
        """Get another reply from another model, device or adapter, and show it beside this one."""
        choice = {"model": model, "device": device, "adapter": adapter}
        self._ask(lambda chat, request: chat.regenerate(turn, replace(request, **choice)), beside=turn)

    def extend(self, turn: Turn) -> None:
        if turn.reply:
            self._ask(lambda chat, request: chat.extend(turn, request))
        else:
            self.refused.emit("The last reply has no text to continue.")

    def retry(self, turn: Turn) -> None:
        if self.conversation.turns[-1:] == [turn]:  # otherwise the chat has moved on while a fix was downloaded
            draft = None if turn.reply or turn.rounds else Draft(turn.prompt, turn.attachments)
            self._ask(lambda chat, request: chat.retry(turn, request), draft)

    def approve(self, answer: Approval) -> None:
        """Answer the question about the tool call that is `awaiting_approval`."""
        if self._approval and not self._approval.done():
            self._approval.set_result(answer)

    def _ask(
        self, add: AddTurn, draft: Draft | None = None, beside: Turn | None = None, files: LateFiles | None = None
    ) -> bool:
        """Add a turn and get its reply, or say why not and return False.

        `draft` goes back into the message box if the turn is refused later.
        """
        controller = self.controller
        if not (model := controller.model) or self.is_busy:
            self.refused.emit(self.why_not_ask)
            return False
        choice = model, controller.device, controller.adapter

        def add_as_chosen(chat: Conversation) -> Awaitable[Turn]:
            return add(chat, chat.request(*choice, controller.service.settings.values))

        self._stop_requested.clear()
        self._asking = controller.spawn(self._add_and_reply(self.conversation, add_as_chosen, draft, beside, files))
        self.changed.emit()
        return True

    async def _add_and_reply(
        self, asked_in: Conversation, add: _Add, draft: Draft | None, beside: Turn | None, files: LateFiles | None
    ) -> None:
        responder, rival = None, self.rival if files else None  # only a message that was typed goes to both
        try:
            if files and (missing := await files.wait(self._stop_requested)):
                self.refused.emit(f"Your message was not sent, because {missing[0].name} is not attached.")
                return
            async with self._order:
                if self._is_open(asked_in):
                    responder = await self._add(self.conversation, add, beside)
                elif files:  # a message goes to the chat in which it was typed, wherever the user has gone since
                    responder = await self._add(asked_in, add, beside)
            if responder:
                await self._follow(responder)
            if responder and rival and not responder.problem and not self._stop_requested.is_set():
                await self._ask_rival(responder, rival)
        finally:
            ended, self._asking, self._responder = self._responder, None, None
            if ended:
                self.reply_ended.emit(ended.turn)
            if draft and (not responder or responder.turn not in responder.conversation.chat.turns):
                whole = draft.joined(Draft(attachments=tuple(files.read))) if files else draft
                await self._give_back(responder.conversation if responder else asked_in, whole)
            self.changed.emit()
            self.listing_changed.emit()

    async def _ask_rival(self, first: Responder, rival: Contender) -> None:
        """Get the second reply of a comparison. The two take turns, so that neither slows the other down."""

        def add(chat: Conversation) -> Awaitable[Turn]:
            return chat.regenerate(first.turn, chat.request(*rival, self.controller.service.settings.values))

        self._responder = None
        self.reply_ended.emit(first.turn)
        async with self._order:
            second = await self._add(first.conversation, add, first.turn)
        if second:
            await self._follow(second)

    async def _follow(self, responder: Responder) -> None:
        await responder.run(self._on_change)
        if responder.problem:
            self.controller.problem.emit(responder.problem)

    async def _add(self, conversation: Conversation, add: _Add, beside: Turn | None) -> Responder | None:
        """Save the new turn and show it. Return None if that was not possible."""
        controller, chat_name = self.controller, conversation.draft_name
        try:
            if conversation is not self.conversation and chat_name:  # it may have been changed or deleted meanwhile
                conversation = await Conversation.open(self.history, chat_name)
            turn = await add(conversation)
        except (UserError, OSError) as error:
            controller.problem.emit(f"Nothing was sent. {describe(error)}")
            return None
        if conversation is self.conversation:
            self.notes.set_draft(chat_name, Draft())  # a first message has given the chat, and its draft, a name
            self.notes.set_draft_of(conversation, self.draft)
            self.notes.set_open_chat(conversation)
        self.notes.save_now()
        aids = controller.service.aids(self._ask_for_approval)
        self._responder = Responder(controller.service.host, conversation, turn, aids, force=controller.force)
        if self._stop_requested.is_set():
            self._responder.cancel()
        self.reply_started.emit(turn, beside)
        self.changed.emit()
        self.listing_changed.emit()
        return self._responder

    def _on_change(self, change: Change) -> None:
        if isinstance(change, TextDelta):
            self.reply_grew.emit(change.text)
        elif isinstance(change, TurnChanged):
            self.turn_changed.emit()

    async def _ask_for_approval(self, call: ToolUse) -> Approval:
        self.awaiting_approval, self._approval = call, asyncio.get_running_loop().create_future()
        self.turn_changed.emit()
        try:
            return await self._approval
        finally:
            self.awaiting_approval = self._approval = None
            self.turn_changed.emit()
