"""The line above the message box, which says what the chat is waiting for, or why a message cannot be sent.

Its room is always reserved, so that the conversation never moves when it has something to say.
"""

from PySide6.QtCore import QEvent, QObject, QTimer
from PySide6.QtWidgets import QFrame, QSizePolicy, QStackedLayout, QWidget

from engine.events import Event, Progress, ProgressEnded
from ui.desktop.activity import ActivityBar
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import Button, Icon, IconButton, ShortenedLabel, announce, keep_room_for, row

_SLOW_SAVE_MS = 400
_REFUSAL_MS = 6000


class Refusal(QFrame):
    """Says for a few seconds why the user's last key or click did nothing."""

    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self.label = ShortenedLabel()
        self.setLayout(row(Icon("information-outline", "warning", 16), self.label, spacing=6, margins=(4, 0, 4, 0)))
        self._clock = QTimer(self, singleShot=True, interval=_REFUSAL_MS)
        state.refused.connect(self._on_refused)
        for outdated in self._clock.timeout, state.opened, state.reply_started, state.reply_ended:
            outdated.connect(self.hide)
        self.hide()

    def _on_refused(self, why: str) -> None:
        self.label.setText(why)
        self.show()
        self._clock.start()
        announce(self, why)


class OwnModelOffer(QFrame):
    """Offers the model and the adapter that wrote a reopened chat's last reply, if others are chosen now."""

    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self._state, self._controller = state, state.controller
        self._own: tuple[str, str | None] | None = None  # the chat's model and adapter, until the offer is settled
        self._chosen_at_opening: tuple[str | None, str | None] = None, None
        self._knows_adapters = False
        self.label = ShortenedLabel("muted")
        self.accept = Button("Switch", self._on_accepted, "swap-horizontal", "flat")
        dismiss = IconButton("Dismiss", "close", self._withdraw)
        self.setLayout(row(Icon("history", size=16), self.label, self.accept, dismiss, spacing=6, margins=(4, 0, 4, 0)))
        state.opened.connect(self._on_opened)
        state.reply_started.connect(self._withdraw)
        self._controller.selection_changed.connect(self._refresh)
        self._controller.adapters_changed.connect(self._on_adapters_listed)
        self.hide()

    def _on_opened(self) -> None:
        turns = self._state.conversation.turns
        self._own = (turns[-1].request.model, turns[-1].request.adapter) if turns else None
        self._chosen_at_opening = self._controller.model, self._controller.adapter
        self._refresh()

    def _on_adapters_listed(self) -> None:
        self._knows_adapters = True
        self._refresh()

    def _refresh(self) -> None:
        controller = self._controller
        chosen = controller.model, controller.adapter
        if chosen == self._own or chosen != self._chosen_at_opening:  # the user has made a choice since
            self._own = None
        if self._own is None or not self._knows_adapters:
            self.hide()
            return
        model, adapter = self._own
        if model not in [each.name for each in controller.models]:
            text, can_switch = f"This chat used {model}, which is not in your library.", False
        elif adapter and adapter not in controller.stored_adapters:
            text = f"This chat used {model} with the adapter {adapter}, which has been removed."
            can_switch = (model, None) != chosen
        elif adapter:
            text, can_switch = f"This chat used {model} with the adapter {adapter}.", True
        else:
            text, can_switch = f"This chat used {model}{' with no adapter' if model == controller.model else ''}.", True
        self.label.setText(text)
        self.accept.describe(f"Switch to {model}")
        self.accept.setVisible(can_switch)
        self.show()

    def _on_accepted(self) -> None:
        if self._own:
            model, adapter = self._own
            self._controller.select_both(model, adapter if adapter in self._controller.stored_adapters else None)
        self._withdraw()

    def _withdraw(self) -> None:
        self._own = None
        self.hide()


class StatusLine(QWidget):
    """Each part shows and hides itself. Of those that show, only the most urgent gets the line."""

    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self._state, controller = state, state.controller
        self.refusal, self.own_model = Refusal(state), OwnModelOffer(state)
        self.reading, self.saving = ActivityBar(state.attaching.cancel), ActivityBar(state.stop)
        self.activity, self.transfer = ActivityBar(self._on_cancel_clicked), ActivityBar(controller.cancel_transfer)
        self._parts = self.refusal, self.reading, self.saving, self.activity, self.own_model, self.transfer
        self._pages = QStackedLayout(self)
        for part in self._parts:
            page = QWidget()
            page.setLayout(row(part))
            self._pages.addWidget(page)
            part.installEventFilter(self)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for part in self.refusal, self.own_model:
            keep_room_for(part)
        self._slow_save = QTimer(self, singleShot=True, interval=_SLOW_SAVE_MS)
        self._slow_save.timeout.connect(lambda: self.saving.show_progress(Progress("Saving your message")))
        for changed in state.changed, state.attaching.changed:
            changed.connect(self._on_changed)
        state.reply_started.connect(lambda: QTimer.singleShot(_SLOW_SAVE_MS, self, self._show_turn))
        state.reply_ended.connect(self._show_turn)
        controller.happened.connect(self._on_event)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.ShowToParent, QEvent.Type.HideToParent):
            self._pages.setCurrentIndex(next((n for n, part in enumerate(self._parts) if not part.isHidden()), 0))
        return False

    def _on_changed(self) -> None:
        """Say which file is being read, and where a sent message is if it has to wait long enough to be noticed."""
        state = self._state
        awaited = [
            path for reading in state.attaching.readings if reading.claimed is not None for path in reading.unread
        ]
        if awaited:
            self.reading.show_progress(Progress(f"Your message will be sent once {awaited[0].name} has been read"))
        else:
            unread = [path for reading in state.attaching.for_draft_of(state.conversation) for path in reading.unread]
            self.reading.show_progress(Progress(f"Reading {unread[0].name}") if unread else None)
        if state.is_busy and state.writing_in is None and not awaited:
            self._slow_save.start()
        else:
            self._slow_save.stop()
            self.saving.show_progress(None)

    def _show_turn(self) -> None:
        """Say so while the reply waits for one that the server asked for. Its own progress then takes this place."""
        replies = self._state.controller.service.host.replies
        if self._state.is_busy and replies[1:]:
            self.activity.show_progress(Progress("Waiting for the model, which is answering another program"))
        elif replies and not self._state.is_busy:
            self.activity.show_progress(None)

    def _on_cancel_clicked(self) -> None:
        if self._state.is_busy:
            self._state.stop()
        else:
            self._state.controller.eject()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Progress | ProgressEnded):
            self.activity.show_progress(event if isinstance(event, Progress) else None)
