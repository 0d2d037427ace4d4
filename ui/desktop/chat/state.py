"""What the chat's widgets share: the open chat, its draft, and the reply under way, which may be in another chat."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer, Signal

from engine.base.background import in_thread, post
from engine.base.errors import UserError, describe
from engine.chats.conversation import Conversation
from engine.chats.records import Chat, ChatSettings, Draft, Request, Turn
from engine.chats.responder import Recorder
from engine.chats.store import History, UnknownChatError, usual_path
from engine.diagnostics.last_run import Run
from engine.events import Event, ReplyGrew
from engine.prompt.attachments import Attachment, read_attachment, require_few
from ui.desktop.controller import Controller

_DRAFT_DELAY_MS = 500
_WATCH_INTERVAL_MS = 2000


@dataclass
class _Live:
    recorder: Recorder
    task: asyncio.Task[None]


class ChatState(QObject):
    opened = Signal()  # another chat; `changed` follows
    changed = Signal()  # its branch, its title, its settings, or whether a reply is under way
    listing_changed = Signal()
    draft_changed = Signal()
    reply_started = Signal(object, object)  # the Turn, and the version to show beside it or None
    reply_grew = Signal(str)
    reply_ended = Signal(object)  # the Turn

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller = controller
        loop = asyncio.get_running_loop()
        self.history = History(usual_path(), lambda text: post(loop, lambda: self._on_replaced(text)))
        self.is_saved = True
        self.conversation, self.draft = Conversation(self.history), Draft()
        self._live: _Live | None = None
        self._revision = 0
        self._unsaved: dict[str, Draft] = {}  # by name: for a moment, or for as long as the disk is full
        self._draft_delay = QTimer(self, singleShot=True, interval=_DRAFT_DELAY_MS)
        self._draft_delay.timeout.connect(self._save_draft)
        self._watch = QTimer(self, interval=_WATCH_INTERVAL_MS)
        self._watch.timeout.connect(self._look_for_changes)
        controller.happened.connect(self._on_event)
        controller.closing.connect(self._on_closing)

    def start(self) -> None:
        """Reopen where the user was. Call once the widgets listen."""
        try:
            self.history.recover()
            self._revision, chat_id = self.history.revision(), self.history.note("window", "chat", str)
        except (UserError, OSError) as error:
            self.history, self.is_saved, chat_id = History(None), False, None
            self.controller.problem.emit(f"{describe(error)} Until DML Chat is started again, chats are not saved.")
        with self.controller.reporting():
            try:
                self._open(chat_id)
            except UnknownChatError:
                self._open(None)
        self.listing_changed.emit()
        self._watch.start()

    @property
    def is_busy(self) -> bool:
        return self._live is not None

    @property
    def can_ask(self) -> bool:
        return not self.is_busy and self.controller.model is not None

    @property
    def is_writing_here(self) -> bool:
        return self.writing_in is self.conversation

    @property
    def writing_in(self) -> Conversation | None:
        return self._live.recorder.conversation if self._live else None

    def is_writing(self, turn: Turn) -> bool:
        return self._live is not None and self._live.recorder.turn is turn

    def open(self, chat_id: str | None) -> None:
        """None starts a new chat."""
        if (chat_id or "") == self.conversation.draft_name:
            return
        self._save_draft()
        with self.controller.reporting():
            self._open(chat_id)
            self._remember_place()

    def configure(self, settings: ChatSettings) -> None:
        self.conversation.configure(settings)
        self.set_draft(self.draft)  # which holds the settings of a new chat
        self.changed.emit()

    def set_draft(self, draft: Draft) -> None:
        self.draft = self._unsaved[self.conversation.draft_name] = draft
        if not self._draft_delay.isActive():
            self._draft_delay.start()
        self.draft_changed.emit()

    def attach(self, paths: Sequence[Path]) -> None:
        async def read(path: Path) -> None:
            file = await in_thread(lambda _: read_attachment(path))
            self.set_draft(self.draft.joined(Draft(attachments=(file,))))

        async def read_all() -> None:
            require_few(len(self.draft.attachments) + len(paths))
            for path in paths:
                with self.controller.reporting():
                    await read(path)

        self.controller.spawn(read_all())

    def detach(self, file: Attachment) -> None:
        self.set_draft(replace(self.draft, attachments=tuple(f for f in self.draft.attachments if f != file)))

    def edit(self, turn: Turn) -> None:
        self.set_draft(Draft(turn.prompt, turn.attachments, turn.id, self.draft.aside or self.draft))

    def cancel_edit(self) -> None:
        if self.draft.aside:
            self.set_draft(self.draft.aside)

    def send(self) -> None:
        draft, conversation, draft_name = self.draft, self.conversation, self.conversation.draft_name
        prompt, edited = draft.text.strip("\n").rstrip(), conversation.tree.get(draft.editing)
        if draft.is_blank or not self._ask(lambda r: conversation.send(prompt, draft.attachments, r, edited), draft):
            return
        self._unsaved.pop(draft_name, None)
        self.set_draft(draft.aside or Draft())
        with self.controller.reporting():
            self._remember_place()
            self.history.set_note("draft", draft_name, None if self.draft == Draft() else self.draft)

    def regenerate(self, turn: Turn) -> None:
        self._ask(lambda request: self.conversation.regenerate(turn, request))

    def regenerate_with(self, turn: Turn, model: str, device: str, adapter: str | None) -> None:
        choice = {"model": model, "device": device, "adapter": adapter}
        self._ask(lambda request: self.conversation.regenerate(turn, replace(request, **choice)), beside=turn)

    def extend(self, turn: Turn) -> None:
        if turn.reply:
            self._ask(lambda request: self.conversation.extend(turn, request))

    def retry(self, turn: Turn) -> None:
        if self.conversation.turns[-1:] == [turn]:  # or else the chat has moved on while a fix was downloaded
            draft = None if turn.reply else Draft(turn.prompt, turn.attachments)
            self._ask(lambda request: self.conversation.retry(turn, request), draft)

    def stop(self) -> None:
        if self._live:
            self.controller.service.runner.stop()

    async def finish_turn(self) -> None:
        await asyncio.sleep(0)  # a turn that was only just sent has yet to reach the runner
        self.stop()
        await self.reply_over()

    async def reply_over(self) -> None:
        if self._live:
            await asyncio.wait([self._live.task])

    def show(self, turn: Turn) -> None:
        if not self.is_writing_here:
            with self.controller.reporting():
                self.conversation.show(turn)
            self.changed.emit()

    def step(self, turn: Turn, by: int) -> None:
        versions = self.conversation.tree.versions(turn)
        if 0 <= (index := versions.index(turn) + by) < len(versions):
            self.show(versions[index])

    def run_of(self, turn: Turn) -> Run:
        return Run(case=self.conversation.tree.case(turn), outcome=turn.outcome)

    def _open(self, chat_id: str | None) -> None:
        if self.writing_in and self.writing_in.chat.id == chat_id:
            conversation = self.writing_in
        else:
            conversation = Conversation(self.history, self.history.load(chat_id) if chat_id else None)
        draft = self._unsaved.get(conversation.draft_name) or conversation.draft()
        conversation.chat.settings = draft.settings or conversation.chat.settings
        self.conversation, self.draft = conversation, replace(draft, settings=None)
        for signal in self.opened, self.changed, self.draft_changed:
            signal.emit()

    def _ask(self, add: Callable[[Request], Turn], draft: Draft | None = None, beside: Turn | None = None) -> bool:
        """`draft` goes back into the composer if the turn is refused."""
        controller, conversation, leaf = self.controller, self.conversation, self.conversation.chat.leaf
        if self.is_busy or controller.model is None:
            return False
        try:
            turn = add(
                conversation.request(controller.model, controller.device, controller.adapter, controller.context)
            )
        except (UserError, OSError) as error:
            controller.problem.emit(f"Nothing was sent. {describe(error)}")
            return False
        recorder = Recorder(conversation, turn)
        self._live = _Live(recorder, controller.spawn(self._reply(recorder, leaf, draft)))
        self.reply_started.emit(turn, beside)
        self.changed.emit()
        self.listing_changed.emit()
        return True

    async def _reply(self, recorder: Recorder, leaf: str | None, draft: Draft | None) -> None:
        turn = recorder.turn
        try:
            await recorder.run(self.controller.ask, self.stop)
        except Exception:
            if len(turn.reply) == turn.kept_characters:  # refused before it ran
                self._take_back(recorder.conversation, turn, leaf, draft)
            raise
        finally:
            self._live = None
            self.reply_ended.emit(turn)
            self.changed.emit()
        if recorder.problem:
            self.controller.problem.emit(recorder.problem)

    def _take_back(self, conversation: Conversation, turn: Turn, leaf: str | None, draft: Draft | None) -> None:
        conversation.take_back(turn, leaf)
        if draft and conversation.draft_name == self.conversation.draft_name:
            self.set_draft(replace(draft, aside=self.draft) if draft.editing else draft.joined(self.draft))
            self._save_draft()
        elif draft:
            conversation.save_draft(draft.joined(self._unsaved.pop(conversation.draft_name, conversation.draft())))
        self.listing_changed.emit()

    def _remember_place(self) -> None:
        self.history.set_note("window", "chat", self.conversation.draft_name or None)

    def _save_draft(self) -> None:
        self._draft_delay.stop()
        if self.conversation.draft_name in self._unsaved:
            with self.controller.reporting():
                self.conversation.save_draft(self.draft)
                del self._unsaved[self.conversation.draft_name]

    def _look_for_changes(self) -> None:
        """A command, or another window, may be using the history too."""
        if self.is_busy:
            return
        with contextlib.suppress(UserError, OSError):  # the user's next action says what is wrong
            if (revision := self.history.revision()) != self._revision:
                self._revision = revision
                self.listing_changed.emit()
                if _outline(stored := self.history.load(self.conversation.chat.id)) != _outline(self.conversation.chat):
                    self.conversation = Conversation(self.history, stored)
                    self.changed.emit()

    def _on_replaced(self, problem: str) -> None:
        self.controller.problem.emit(problem)
        self.listing_changed.emit()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ReplyGrew) and self._live:
            self._live.recorder.grow(event.text, event.outcome)
            self.reply_grew.emit(event.text)

    def _on_closing(self) -> None:
        self._watch.stop()
        self._save_draft()
        self.history.close()


def _outline(chat: Chat) -> object:
    return chat.title, chat.pinned, chat.settings, [(turn.id, turn.state, len(turn.reply)) for turn in chat.turns]
