"""The Chat view, which lays out the list of chats, the open chat's transcript and the composer."""

import importlib
from typing import TYPE_CHECKING

from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QStackedWidget, QWidget

from engine.base import in_thread
from engine.case import Outcome
from engine.chats import ChatEntry, Conversation, Turn, turn_summary
from engine.events import BackgroundFailure, Event, Progress
from engine.inference import outcome_headline
from engine.prompt import answer_of
from ui.desktop.banners import Banners
from ui.desktop.chat.actions import ChatActions
from ui.desktop.chat.composer import Composer
from ui.desktop.chat.failure_card import offer_fixes
from ui.desktop.chat.find_bar import FindBar
from ui.desktop.chat.header import Header
from ui.desktop.chat.history_panel import HistoryPanel
from ui.desktop.chat.state import ChatState
from ui.desktop.chat.status_line import StatusLine
from ui.desktop.chat.titler import Titler
from ui.desktop.chat.toast import Toast
from ui.desktop.chat.transcript import Transcript
from ui.desktop.chat.welcome import Welcome
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import announce, centred, clear, column, frame, row

if TYPE_CHECKING:
    from ui.desktop.chat.turn_view import TurnView

_WARM_UP_DELAY_MS = 500


class ChatView(QWidget):
    """Builds the chat's widgets, and updates them from the signals of ChatState and the events of the engine."""

    fold_requested = Signal()  # the user wants to show or hide the list of chats

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self.state = state = ChatState(controller)
        self.chat_actions = chat_actions = ChatActions(state, self)
        self.history = HistoryPanel(state, chat_actions, self.new_chat)
        self.header = Header(
            state, chat_actions, self.fold_requested.emit, self.new_chat, lambda: self.find_bar.begin()
        )
        self.welcome = Welcome(controller)
        self.transcript = Transcript(self._make_view)
        self.composer = Composer(state)
        self.status, self.toast, self._pages = StatusLine(state), Toast(chat_actions.undo), QStackedWidget()
        self.find_bar, self.titler = FindBar(state, self.transcript), Titler(state, chat_actions)
        self._pages.addWidget(self.welcome)
        self._pages.addWidget(self.transcript)
        self.page_area = frame(column(self._pages))  # what banners may cover
        self.page_area.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        Banners(self.toast).float_over(self.page_area, above_bottom=lambda: 0)
        bottom = column(self.status, self.composer, spacing=2, margins=(20, 2, 20, 12))
        main = column(self.header, self.find_bar, self.page_area, centred(bottom), spacing=0)
        main.setStretchFactor(self.page_area, 1)
        self.setLayout(row(self.history, main, spacing=0))
        self.setFocusProxy(self.composer)
        self.history.chosen.connect(self._on_chosen)
        self.composer.meter.measured.connect(self._on_measured)
        self.composer.editor.paged.connect(self.transcript.turn_page)
        self.transcript.view_built.connect(self._mark_context)
        chat_actions.said.connect(self.toast.say)
        state.opened.connect(self._on_opened)
        state.changed.connect(self._refresh)
        state.reply_started.connect(self._on_reply_started)
        state.reply_grew.connect(self._on_reply_grew)
        state.turn_changed.connect(self._on_turn_changed)
        state.reply_ended.connect(self._on_reply_ended)
        controller.happened.connect(self._on_event)
        controller.selection_changed.connect(self._refresh)
        controller.transfer_changed.connect(self._on_transfer_changed)
        warm_up = QTimer(self, singleShot=True)
        warm_up.timeout.connect(lambda: controller.spawn(_warm_up()))
        warm_up.start(_WARM_UP_DELAY_MS)
        controller.closing.connect(warm_up.stop)

    @property
    def conversation(self) -> Conversation:
        return self.state.conversation

    @property
    def streaming(self) -> "TurnView | None":
        """The view of the turn whose reply is being written, if there is one."""
        return self.transcript.held

    def stop(self) -> None:
        self.state.stop()

    def new_chat(self) -> None:
        self.state.open(None)
        self.composer.setFocus()

    def escape(self) -> bool:
        """Clear or close a search, or stop the reply, or cancel an edit. Return whether any was done."""
        has_acted = True
        if self.history.search.hasFocus():
            self.history.search.clear()
        elif not self.find_bar.isHidden():
            self.find_bar.dismiss()
        elif self.state.is_busy:
            self.stop()
        elif self.state.draft.editing:
            self.state.cancel_edit()
        else:
            has_acted = False
        if self.isVisible():
            self.composer.setFocus()
        return has_acted

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.composer.editor.set_most_height(self.height() // 4)

    @property
    def _is_empty(self) -> bool:
        return not self.conversation.turns and not self.transcript.below.count()

    def _make_view(self, turn: Turn) -> "TurnView":
        from ui.desktop.chat.turn_view import TurnView  # imports Markdown, which would slow the start

        return TurnView(self.state, turn)

    def _refresh(self) -> None:
        if not self.streaming:  # the reply may have begun while another chat was open
            for turn in filter(self.state.is_writing, self.conversation.turns[-1:]):
                self.transcript.hold(self._make_view(turn))
        self.transcript.show_turns(self.conversation.turns)
        if self.transcript.isHidden():  # a hidden page has no size yet, and its turns would be laid out twice
            self.transcript.resize(self._pages.size())
        self._pages.setCurrentWidget(self.welcome if self._is_empty and self.state.is_started else self.transcript)
        for view in self.transcript.views.values():
            view.refresh()

    def _mark_context(self, index: int, view: "TurnView") -> None:
        left_out = self.composer.meter.turns_left_out
        view.mark_context(is_left_out=index < left_out, is_first_seen=0 < left_out == index)

    def _on_transfer_changed(self, progress: Progress | None) -> None:
        self.status.transfer.show_progress(None if self.welcome.activity.isVisibleTo(self) else progress)

    def _on_measured(self) -> None:
        for index, view in self.transcript.views.items():
            self._mark_context(index, view)

    def _on_opened(self) -> None:
        clear(self.transcript.below)
        self.transcript.show_turns([])
        self.transcript.follow()

    def _on_chosen(self, entry: ChatEntry, query: str) -> None:
        """Open a chat from the list. If a search found it, scroll to the match."""

        async def open_at_hit() -> None:
            await self.state.open_now(entry.id)
            if turn := self.conversation.tree.get(entry.turn):
                await self.state.show_now(turn)
            if turn and turn in self.conversation.turns:
                self.transcript.reveal(turn, lambda view: view.highlight(query))
            else:
                self.composer.setFocus()

        self.state.in_order(open_at_hit)

    def _on_reply_started(self, turn: Turn, beside: Turn | None) -> None:
        if not self.state.is_writing_here:
            return
        clear(self.transcript.below)
        self.toast.hide()
        self.transcript.hold(view := self._make_view(turn))
        view.compare_with(beside)
        self.transcript.show_turns(self.conversation.turns)
        self.transcript.follow()
        if self.isVisible():
            self.composer.setFocus()

    def _on_reply_grew(self, text: str) -> None:
        if self.streaming:
            self.streaming.reply.append(text)

    def _on_turn_changed(self) -> None:
        if self.streaming:
            self.streaming.refresh()
        if self.state.awaiting_approval and self.isVisible() and self.state.is_writing_here:
            self.transcript.follow()
        elif self.state.awaiting_approval and self.state.writing_in:
            self._controller.problem.emit(
                f"A tool call in “{self.state.writing_in.chat.title}” is waiting for your answer."
            )

    def _on_reply_ended(self, turn: Turn) -> None:
        if self.streaming:
            self.streaming.reply.flush()
        self.transcript.hold(None)
        if turn.outcome:
            has_failed = turn.outcome.status != "ok"
            ending = outcome_headline(turn.outcome) if has_failed else turn_summary(turn)[0]
            announce(self, f"{answer_of(turn.reply, turn.began_in_thinking)}\n{ending}")
            if has_failed and turn not in self.conversation.turns:
                self._controller.problem.emit(f"{ending}. The chat that was being answered has the details.")

    def _on_event(self, event: Event) -> None:
        if isinstance(event, BackgroundFailure) and not self.state.is_busy:  # a waiting turn reports its own failure
            self._on_background_failure(event.outcome)

    def _on_background_failure(self, outcome: Outcome) -> None:
        """Show a failure that belongs to no reply, such as a model that did not load or a worker that died idle."""
        if outcome.stage == "start" and outcome.exit is None:  # no worker ran, and the message says why
            self._controller.problem.emit(outcome.error)
            return
        run = self._controller.service.run_to_report()
        clear(self.transcript.below)
        self.transcript.below.addWidget(card := offer_fixes(self.state, outcome, lambda: run, self._on_loading_again))
        card.show()
        self._refresh()
        self.transcript.follow()
        if self.isVisible():
            announce(self, outcome_headline(outcome))
        else:
            self._controller.problem.emit(f"{outcome_headline(outcome)}. The Chat view has the details.")

    def _on_loading_again(self) -> None:
        clear(self.transcript.below)
        self._refresh()


async def _warm_up() -> None:
    """Import the code that shows a turn, soon after the window has opened, so that the first reply does not wait."""

    def work(_: object) -> None:
        from ui.desktop.chat import markdown  # slow to import, so it is done on this thread

        markdown.warm_up(code_style)

    code_style = theme().colours.code_style
    await in_thread(work)
    importlib.import_module("ui.desktop.chat.turn_view")  # Qt's classes must be loaded on the main thread
