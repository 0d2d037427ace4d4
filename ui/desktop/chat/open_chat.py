"""Which chat is open, its draft, and the history behind both. ui.desktop.chat.state adds asking for replies.

The history can keep a call waiting for seconds, so no method here waits for it. Each starts a task, the tasks run in
the order in which the user acted, and signals tell the widgets what has changed.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer, Signal

from engine.base import UserError, describe, off_loop, post
from engine.chats import (
    Chat,
    ChatSettings,
    Conversation,
    Draft,
    History,
    Responder,
    Turn,
    UnknownChatError,
)
from engine.diagnostics import Run
from engine.prompt import Attachment, read_attachment
from ui.desktop.chat.attaching import Attaching, Reader, Reading
from ui.desktop.chat.note_saver import NoteSaver
from ui.desktop.controller import Controller

_WATCH_INTERVAL_MS = 2000


class OpenChat(QObject):
    opened = Signal()  # another chat is shown; `changed` follows
    changed = Signal()  # its branch, its title or its settings have changed, or a reply has begun or ended
    listing_changed = Signal()
    draft_changed = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller
        loop = asyncio.get_running_loop()
        self._use(controller.service.open_history(lambda text: post(loop, lambda: self._on_rescued(text))))
        self.draft = Draft()
        self.is_started = False  # until the history has been opened
        self.is_saved = True  # False if it could not be, and chats are kept only in memory
        self._order = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()
        self._asking: asyncio.Task[None] | None = None  # from the click until the reply is saved
        self._responder: Responder | None = None  # from when its message is saved
        self._stop_requested = asyncio.Event()
        self.attaching = Attaching(controller, self._on_file_read)
        self._revision = 0
        self._watch = QTimer(self, singleShot=True, interval=_WATCH_INTERVAL_MS)
        self._watch.timeout.connect(lambda: controller.spawn(self._look_for_changes()))
        controller.before_closing.append(self._close)
        controller.closing.connect(self._watch.stop)

    @property
    def is_busy(self) -> bool:
        return self._asking is not None

    @property
    def is_writing_here(self) -> bool:
        return self.is_busy and self.writing_in in (None, self.conversation)

    @property
    def writing_in(self) -> Conversation | None:
        return self._responder.conversation if self._responder else None

    def is_writing(self, turn: Turn) -> bool:
        return self._responder is not None and self._responder.turn is turn

    def in_memory(self, chat_id: str) -> Conversation | None:
        """Return a chat if it is open or being answered. Change it through this object, not in the history."""
        return next((each for each in (self.conversation, self.writing_in) if each and each.chat.id == chat_id), None)

    def run_of(self, turn: Turn) -> Run:
        """Return a turn as a run, for a report or the lab."""
        return Run(case=self.conversation.tree.case(turn), outcome=turn.outcome)

    def in_order(self, change: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Make a change once those before it are done. If it fails, the window says why."""

        async def run() -> None:
            async with self._order:
                await change()

        task = self.controller.spawn(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return task

    async def settled(self) -> None:
        """Wait until every change so far has been made, and a message that was sent has been saved."""
        await asyncio.sleep(0)  # a message that was only just sent has yet to queue up
        async with self._order:
            pass

    # Which chat is shown.

    def start(self) -> None:
        """Open the history, and the chat that was open last time. Call this once the widgets listen."""
        self.in_order(self._start)

    def open(self, chat_id: str | None) -> asyncio.Task[None]:
        """Show a saved chat, or a new one if `chat_id` is None."""
        return self.in_order(lambda: self.open_now(chat_id))

    async def open_now(self, chat_id: str | None) -> None:
        """Do what `open` does, from inside a change that is already `in_order`."""
        if (chat_id or "") != self.conversation.draft_name:
            await self._load(chat_id)
            self.notes.set_open_chat(self.conversation)

    def open_temporary(self) -> asyncio.Task[None]:
        """Show a new chat that is never saved, and that is gone once another is opened."""

        async def work() -> None:
            self._show(await Conversation.temporary(self.history), Draft())
            self.notes.set_open_chat(self.conversation)

        return self.in_order(work)

    def show(self, turn: Turn) -> asyncio.Task[None]:
        """Switch to a branch that has `turn`."""
        return self.in_order(lambda: self.show_now(turn))

    def step(self, turn: Turn, by: int) -> None:
        """Show the previous or the next version of a turn."""
        versions = self.conversation.tree.versions(turn)
        if 0 <= (index := versions.index(turn) + by) < len(versions):
            self.show(versions[index])

    def configure(self, settings: ChatSettings) -> asyncio.Task[None]:
        return self.in_order(lambda: self.configure_now(settings))

    def adjust(self, change: Callable[[ChatSettings], ChatSettings]) -> asyncio.Task[None]:
        """Change some of the open chat's settings, as they are once the earlier changes have been made."""
        return self.in_order(lambda: self.configure_now(change(self.conversation.chat.settings)))

    async def configure_now(self, settings: ChatSettings) -> None:
        await self.conversation.configure(settings)
        self.set_draft(self.draft)  # which also holds the settings of a chat without a message
        self.changed.emit()

    # The draft.

    def set_draft(self, draft: Draft) -> None:
        self.draft = draft
        if self.is_started:  # before that, it would replace a saved draft that has not been read yet
            self.notes.set_draft_of(self.conversation, draft)
        self.draft_changed.emit()

    def attach(self, paths: Sequence[Path], read: Reader | None = None) -> None:
        """Read files in the background. They join this chat's draft, even if another chat is opened meanwhile."""
        unread = sum(len(reading.unread) for reading in self.attaching.for_draft_of(self.conversation))
        conversation = self.conversation if self.is_started else None
        self.attaching.begin(paths, conversation, len(self.draft.attachments) + unread, read or read_attachment)

    def detach(self, file: Attachment) -> None:
        self.set_draft(replace(self.draft, attachments=tuple(f for f in self.draft.attachments if f != file)))

    def edit(self, turn: Turn) -> None:
        """Put a turn's message into the composer. What was being typed comes back afterwards."""
        self.set_draft(Draft(turn.prompt, turn.attachments, turn.id, self.draft.aside or self.draft))

    def cancel_edit(self) -> None:
        if self.draft.aside:
            self.set_draft(self.draft.aside)

    # The reply under way, which may be in another chat.

    def stop(self) -> None:
        """Stop the window's own reply. Replies that other callers asked of the same host go on."""
        self._stop_requested.set()
        if self._responder:
            self._responder.cancel()

    async def finish_turn(self) -> None:
        """Stop the reply under way, and wait until it is saved."""
        self.stop()
        await self.reply_over()

    async def reply_over(self) -> None:
        if self._asking:
            await asyncio.wait([self._asking])

    async def _give_back(self, conversation: Conversation, draft: Draft) -> None:
        """Put a message that was refused back into its chat's draft, before whatever has been typed since."""
        if self._is_open(conversation):
            self.set_draft(replace(draft, aside=self.draft) if draft.editing else draft.joined(self.draft))
            self.notes.set_open_chat(self.conversation)
        else:
            await self._change_saved_draft(conversation, draft.joined)

    async def _on_file_read(self, reading: Reading, file: Attachment) -> None:
        def attach(draft: Draft) -> Draft:
            return draft.joined(Draft(attachments=(file,)))

        async with contextlib.nullcontext() if self._is_open(reading.conversation) else self._order:
            if reading.claimed is not None:
                reading.claimed.append(file)
            elif reading.conversation and not self._is_open(reading.conversation):
                await self._change_saved_draft(reading.conversation, attach)
            else:
                self.set_draft(attach(self.draft))

    async def _change_saved_draft(self, conversation: Conversation, change: Callable[[Draft], Draft]) -> None:
        """Change the draft of a chat that is not open, unless that chat has been deleted."""
        with contextlib.suppress(UnknownChatError):
            await Conversation.open(self.history, name := conversation.draft_name)
            self.notes.set_draft(name, change(await self.notes.draft(name)))

    def _is_open(self, conversation: Conversation | None) -> bool:
        return conversation is None or conversation.draft_name == self.conversation.draft_name

    # The history.

    def _use(self, history: History) -> None:
        self.history, self.conversation = history, Conversation(history)
        self.notes = NoteSaver(self.controller, history)

    async def _start(self) -> None:
        try:
            self.is_saved, self._revision, chat_id = await off_loop(_open_history, self.history)
        except (UserError, OSError) as error:
            self._use(self.controller.service.open_history(in_memory=True))
            self.is_saved, chat_id = False, None
            self.controller.problem.emit(f"{describe(error)} Until DML Chat is started again, chats are not saved.")
        try:
            with contextlib.suppress(UnknownChatError):
                if chat_id and not self.is_busy:  # a message that was sent already belongs in a new chat
                    await self._load(chat_id)
            if not self.is_started:
                await self._load(None)
        finally:
            self.is_started = True
            self.listing_changed.emit()
            self._watch.start()

    async def _load(self, chat_id: str | None) -> None:
        if self.writing_in and self.writing_in.chat.id == chat_id:
            conversation = self.writing_in
        else:
            conversation = await Conversation.open(self.history, chat_id)
        draft = await self.notes.draft(conversation.draft_name)
        if not self.is_started and self.is_busy and chat_id:
            return  # a message was sent while this chat was being read
        conversation.chat.settings = draft.settings or conversation.chat.settings
        self._show(conversation, draft)

    def _show(self, conversation: Conversation, draft: Draft) -> None:
        if self.is_writing_here and self.conversation.is_temporary:  # nobody could ever read the reply
            self.stop()
        typed_early = Draft() if self.is_started else self.draft
        for reading in self.attaching.readings:
            reading.conversation = reading.conversation or conversation
        self.conversation, self.draft, self.is_started = conversation, replace(draft, settings=None), True
        self.opened.emit()
        self.changed.emit()
        if typed_early.is_blank:
            self.draft_changed.emit()
        else:
            self.set_draft(self.draft.joined(typed_early))

    async def show_now(self, turn: Turn) -> None:
        if self.writing_in is not self.conversation and turn in self.conversation.chat.turns:
            await self.conversation.show(turn)
            self.changed.emit()

    async def _look_for_changes(self) -> None:
        """Show what a command, or another window, has written to the history."""
        with contextlib.suppress(UserError, OSError):  # the user's next action says what is wrong
            if not self.is_busy and (revision := await off_loop(self.history.revision)) != self._revision:
                self._revision, shown = revision, self.conversation.chat
                self.listing_changed.emit()
                stored = await off_loop(self.history.load, shown.id)
                is_untouched = shown is self.conversation.chat and not self.is_busy and not self._changes
                if is_untouched and _outline(stored) != _outline(shown):
                    self.conversation = Conversation(self.history, stored)
                    self.changed.emit()
        self._watch.start()

    def _on_rescued(self, problem: str) -> None:
        self.controller.problem.emit(problem)
        self.listing_changed.emit()

    async def _close(self) -> None:
        """Finish the changes that are waiting, and save the reply so far and the drafts."""
        await self.settled()
        if self._asking:
            self._asking.cancel()  # unlike Stop, this leaves the reply marked as interrupted
            await self.reply_over()
        with self.controller.reporting():
            await self.notes.flush()
        await off_loop(self.history.close)


def _open_history(history: History) -> tuple[bool, int, str | None]:
    """Return whether chats can be saved, the history's revision, and the chat that was open last.

    This is one call, so that the start waits only once.
    """
    is_read_only = history.work_unsaved_if_read_only()
    history.recover()
    return not is_read_only, history.revision(), history.note("window", "chat", str)


def _outline(chat: Chat) -> object:
    """Return enough of a chat to tell whether it has changed."""
    turns = [(turn.id, turn.state, len(turn.reply)) for turn in chat.turns]
    return chat.title, chat.pinned, chat.folder, chat.settings, turns
