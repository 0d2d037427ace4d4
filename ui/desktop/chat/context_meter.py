"""The meter in the composer that shows how much of the model's context the next prompt would fill."""

from __future__ import annotations  # so that the tokenizer is imported only on the thread that counts

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QSizePolicy, QWidget

from engine import models, prompt
from engine.base import UserError, in_thread
from engine.chats import messages_for, turns_left_out
from engine.prompt import user_message
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import Bar, Label, row, set_role, set_tooltip

_DELAY_MS = 200


class ContextMeter(QWidget):
    """Counts the tokens of the whole next prompt as the user types, on a thread so that typing never waits."""

    measured = Signal()  # `usage` and `turns_left_out` have been updated

    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self._state = state
        self.usage: prompt.ContextUsage | None = None
        self.turns_left_out = 0  # how many of the oldest turns no longer fit the context
        self._meter: prompt.TokenMeter | None = None
        self._is_measuring = self._is_stale = False
        self.label, self._bar = Label(role="small"), Bar("Context used")
        self.label.setMinimumWidth(1)
        self._bar.setFixedWidth(56)
        self.setLayout(row(self._bar, self.label))
        self.setSizePolicy(QSizePolicy.Policy.Maximum, QSizePolicy.Policy.Fixed)
        set_tooltip(
            self, "The tokens that the model will read next. The oldest turns are left out to keep room for a reply."
        )
        self._bar.hide()
        self._delay = QTimer(self, singleShot=True, interval=_DELAY_MS)
        self._delay.timeout.connect(self._on_delay_over)
        for changed in state.draft_changed, state.changed, state.controller.selection_changed:
            changed.connect(self._on_changed)
        state.opened.connect(lambda: self._show(None, 0))
        state.controller.closing.connect(self._delay.stop)

    def _on_changed(self) -> None:
        self._is_stale = True
        if not self._delay.isActive() and not self._is_measuring:
            self._delay.start()

    def _on_delay_over(self) -> None:
        self._is_measuring, self._is_stale = True, False
        self._state.controller.spawn(self._measure())

    async def _measure(self) -> None:
        state, controller = self._state, self._state.controller
        conversation, draft, model = state.conversation, state.draft, controller.model
        edited, settings = conversation.tree.get(draft.editing), conversation.chat.settings
        earlier = conversation.tree.branch_to(edited)[:-1] if edited else conversation.turns
        service, device, context, usage = controller.service, controller.device, controller.context, None
        tools = earlier[-1].request.options.tools if earlier and settings.tool_servers else None  # as they were last
        is_searched = False

        def work(_: object) -> tuple[prompt.ContextUsage, bool]:
            def measured(files: Sequence[prompt.Attachment]) -> prompt.ContextUsage:
                messages = messages_for(
                    settings.system, earlier, user_message(draft.text, files), with_tools=bool(tools)
                )
                return self._meter_for(found.path).measure(messages, draft.attachments, replace(options, tools=tools))

            found = service.library.find(model or "")
            options = prompt.with_defaults(
                settings.options(context), models.defaults_of(found, service.device(device), service.host.worker_pid)
            )
            whole, images = measured(draft.attachments), [file for file in draft.attachments if file.image]
            is_too_long = whole.tokens > prompt.room_for_prompt(whole.context, options.max_tokens)
            is_searched = is_too_long and len(images) < len(draft.attachments)
            return measured(images) if is_searched else whole, is_searched

        try:
            with contextlib.suppress(UserError, OSError):  # the error is shown when the message is sent
                usage, is_searched = await in_thread(work) if model else (None, False)
        finally:
            self._is_measuring = False
        if conversation is state.conversation:
            self._show(
                usage, turns_left_out(earlier, usage.left_out, with_tools=bool(tools)) if usage else 0, is_searched
            )
        if self._is_stale:
            self._delay.start()

    def _meter_for(self, folder: Path) -> prompt.TokenMeter:
        if self._meter is None or self._meter.folder != folder:
            self._meter = prompt.TokenMeter(folder)
        return self._meter

    def _show(self, usage: prompt.ContextUsage | None, left_out: int, is_searched: bool = False) -> None:
        self.usage, self.turns_left_out = usage, left_out
        text = f"{usage.tokens:,} / {usage.context:,} tokens" if usage else ""
        if usage and not usage.fits:
            text += " · too long to send"
        elif is_searched:
            text += " · long files are searched"
        elif left_out:
            text += f" · {left_out:,} turn{'' if left_out == 1 else 's'} left out"
        self.label.setText(text)
        set_role(self.label, "alarm" if usage and not usage.fits else "small")
        self._bar.setVisible(usage is not None)
        self._bar.set_share(*((usage.tokens, usage.context) if usage else (0, 1)))
        self.measured.emit()
