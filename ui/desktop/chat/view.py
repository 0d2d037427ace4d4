"""The Chat view: send a turn, stream its reply, and show how it ended."""

import asyncio
import functools

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QStackedWidget, QWidget

from engine.case import Outcome
from engine.chat.conversation import Conversation, Turn
from engine.diagnostics import wording
from engine.diagnostics.fixes import Fix, fixes_for
from engine.diagnostics.last_run import Run
from engine.events import BackgroundFailure, Event, Idle, Progress, ReplyGrew
from ui.desktop.activity import ActivityBar
from ui.desktop.chat.composer import Composer
from ui.desktop.chat.failure_card import FailureCard
from ui.desktop.chat.transcript import Transcript, TurnView
from ui.desktop.chat.welcome import Welcome
from ui.desktop.controller import Controller
from ui.desktop.dialogs import confirm
from ui.desktop.widgets import Button, centred, column


class ChatView(QWidget):
    turn_started = Signal()
    cleared = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self.conversation = Conversation()
        self.streaming: TurnView | None = None
        self._replying: asyncio.Task[None] | None = None
        self._retry_buttons: list[Button] = []
        self.welcome, self.transcript, self.composer = Welcome(controller), Transcript(), Composer()
        self.activity, transfer = ActivityBar(self._on_cancel_clicked), ActivityBar(controller.cancel_transfer)
        self._pages = QStackedWidget()
        self._pages.addWidget(self.welcome)
        self._pages.addWidget(self.transcript)
        layout = column(
            self._pages, centred(column(transfer, self.activity, self.composer, margins=(20, 6, 20, 16))), spacing=0
        )
        layout.setStretch(0, 1)
        self.setLayout(layout)
        self.setFocusProxy(self.composer)
        self.composer.send_requested.connect(self.send)
        self.composer.stop_requested.connect(self.stop)
        self.composer.new_chat_requested.connect(self.ask_to_clear)
        controller.happened.connect(self._on_event)
        controller.transfer_changed.connect(
            lambda step: transfer.show_progress(None if self.transcript.is_empty else step)
        )
        controller.selection_changed.connect(self._refresh)

    def send(self, prompt: str) -> None:
        self._retire_retry_buttons()
        self.conversation.turns.append(Turn(prompt))
        self.streaming = TurnView(prompt)
        self.transcript.add(self.streaming)
        self.transcript.follow()
        self._refresh()
        self.turn_started.emit()
        self._replying = self._controller.spawn(self._reply(self.conversation.turns[-1], self.streaming))

    def stop(self) -> None:
        self._controller.service.runner.stop()

    async def finish_turn(self) -> None:
        self.stop()
        if self._replying:
            await asyncio.wait([self._replying])

    def ask_to_clear(self) -> None:
        if not self.streaming and not self.transcript.is_empty:
            confirm(self, "New chat", "Discard this conversation? It is not saved.", "Discard", self._clear)

    async def _reply(self, turn: Turn, view: TurnView) -> None:
        case = self._controller.case(self.conversation.messages())
        try:
            turn.outcome = await self._controller.ask(case)
        except Exception:  # refused before it ran
            self._take_back(view)
            self.composer.put_back(turn.prompt)
            raise
        else:
            view.finish(turn.outcome)
            if turn.outcome.status != "ok":
                self._show_failure(turn.outcome, Run(case=case, outcome=turn.outcome), view)
        finally:
            self.streaming = None
            self._refresh()

    def _show_failure(self, outcome: Outcome, run: Run | None, view: TurnView | None) -> None:
        """`view` is the turn that failed, if any did."""
        controller = self._controller

        def send_again() -> None:
            if self._retry_buttons is not buttons:  # the chat has moved on during a download
                return
            if view is None:  # only a load had failed, and it is under way again
                self._retire_retry_buttons()
                self.transcript.remove(card)
                self._refresh()
            elif outcome.text:
                self.send(self.conversation.turns[-1].prompt)
            else:  # nothing to keep, so the turn is simply run again
                self.transcript.remove(card)
                self.send(self._take_back(view))

        fixes = fixes_for(outcome, controller.service.devices.devices, controller.service.library)
        if outcome.stage != "idle" and not any(fix.force for fix in fixes):
            fixes.append(Fix("Try again"))
        self._retire_retry_buttons()
        buttons = [Button(fix.label, functools.partial(controller.apply, fix, send_again)) for fix in fixes]
        self._retry_buttons = buttons
        report = Button("Report", lambda: controller.report_requested.emit(run), "bug-outline")
        card = FailureCard(outcome, [*buttons, report])
        self.transcript.add(card)
        self._refresh()

    def _take_back(self, view: TurnView) -> str:
        self.transcript.remove(view)
        return self.conversation.turns.pop().prompt

    def _retire_retry_buttons(self) -> None:
        for button in self._retry_buttons:
            button.hide()
        self._retry_buttons = []

    def _clear(self) -> None:
        self._retry_buttons = []
        self.conversation = Conversation()
        self.transcript.clear()
        self._refresh()
        self.cleared.emit()

    def _refresh(self) -> None:
        self.composer.set_state(busy=self.streaming is not None, model=self._controller.model)
        self._pages.setCurrentWidget(self.welcome if self.transcript.is_empty else self.transcript)

    def _on_cancel_clicked(self) -> None:
        if self.streaming:
            self.stop()
        else:
            self._controller.eject()

    def _on_event(self, event: Event) -> None:
        match event:
            case ReplyGrew(text) if self.streaming:
                self.streaming.reply.append(text)
            case Progress():
                self.activity.show_progress(event)
            case Idle():
                self.activity.show_progress(None)
            case BackgroundFailure(outcome) if not self.streaming:  # a waiting turn reports its own failure
                self._on_background_failure(outcome)

    def _on_background_failure(self, outcome: Outcome) -> None:
        if outcome.stage == "start" and outcome.exit is None:  # refused, in words that say it all
            self._controller.problem.emit(outcome.error)
            return
        self._show_failure(outcome, self._controller.service.run_to_report(), None)
        if not self.isVisible():
            self._controller.problem.emit(f"{wording.headline(outcome)}. The Chat view has the details.")
