"""The widget for one turn of a chat: the user's message, the reply, what wrote it, and the buttons below it."""

import math
from functools import partial

import shiboken6
from PySide6.QtCore import QPoint, QSize
from PySide6.QtWidgets import QSizePolicy, QWidget

from engine.chats import Turn, find_hits, is_cut_short, turn_summary
from engine.prompt import answer_of
from ui.desktop.chat import turn_menus
from ui.desktop.chat.attachment_chips import AttachmentButton
from ui.desktop.chat.failure_card import FailureCard, offer_fixes
from ui.desktop.chat.page_column import PageColumn, discard
from ui.desktop.chat.pictures import Thumbnail
from ui.desktop.chat.reply_view import ReplyView
from ui.desktop.chat.sources import SourcesView
from ui.desktop.chat.state import ChatState
from ui.desktop.chat.text_view import TextView
from ui.desktop.chat.tool_calls import RoundsView
from ui.desktop.chat.versions import OtherVersion, Switcher, caption
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, CopyButton, IconButton, Label, MenuButton, column, frame, row

_BUBBLE_WIDTH = 600
_MEASURED_CHARACTERS = 4000


class _PromptText(PageColumn):
    """The user's message. It asks for just the width of its text, so that a short message gets a small bubble."""

    def __init__(self, text: str) -> None:
        super().__init__("Your message", is_typed=True)
        self.setSizePolicy(QSizePolicy.Policy.Maximum, QSizePolicy.Policy.Fixed)
        self.resize(_BUBBLE_WIDTH, 0)
        self.show_text(text)
        self._is_short = len(text) < _MEASURED_CHARACTERS and len(self.pages) == 1 and not self.pages[0].headers
        self._measure()
        theme().changed.connect(self._measure)

    def sizeHint(self) -> QSize:
        return QSize(self._width, super().sizeHint().height())

    def _measure(self) -> None:
        self._width = _BUBBLE_WIDTH
        if self._is_short and shiboken6.isValid(self.pages[0]):  # a discarded turn loses its pages one at a time
            self.pages[0].ensurePolished()
            unwrapped = self.pages[0].document().clone()
            unwrapped.setTextWidth(_BUBBLE_WIDTH)
            self._width = math.ceil(unwrapped.idealWidth()) + 4
        self.updateGeometry()


class TurnView(QWidget):
    """Shows one turn.

    Views are built while the reader scrolls, so that has to be quick. Parts that few turns have, such as the version
    switcher and the failure card, are therefore made only when they are needed.
    """

    def __init__(self, state: ChatState, turn: Turn) -> None:
        super().__init__()
        self._state, self.turn = state, turn
        self.reply, self.footer = ReplyView(turn.reply, lambda: turn.began_in_thinking), Label(role="small", wrap=True)
        self.context_mark = Label(role="mark", wrap=True)
        self.edit = IconButton("Edit message", "pencil-outline", partial(state.edit, turn))
        self.copy = CopyButton(lambda: answer_of(turn.reply, turn.began_in_thinking), "")
        self.copy.describe("Copy reply")
        self.regenerate = IconButton("Regenerate", "refresh", partial(state.regenerate, turn))
        self.more = MenuButton("More for this reply", partial(turn_menus.fill, state, turn, self))
        self.switcher: Switcher | None = None
        self.extend: Button | None = None
        self.other: OtherVersion | None = None
        self.rounds: RoundsView | None = None
        self.sources: SourcesView | None = None
        self._card: FailureCard | None = None
        self._has_ended = False
        files = [row(48, None, Thumbnail(file) if file.image else AttachmentButton(file)) for file in turn.attachments]
        message = row(24, None, column(None, self.edit), spacing=4)
        if turn.prompt.strip():
            message.addWidget(frame(column(_PromptText(turn.prompt), margins=(13, 9, 11, 9)), "bubble"))
        self._actions = row(self.copy, self.regenerate, self.more, None, spacing=2)
        self._caption = Label(role="caption", wrap=True)
        self.keep = Button("Keep this", partial(self.compare_with, None), "check", "flat")
        self._heading = frame(row(self._caption, self.keep))
        self._own = column(self._heading, self.reply, self.footer, None, spacing=8)
        self._columns = row(self._own, spacing=16)
        self._layout = column(self.context_mark, *files, message, 6, self._columns, self._actions, spacing=4)
        self.setLayout(self._layout)
        self.context_mark.hide()
        self._heading.hide()
        self.refresh()

    def refresh(self) -> None:
        """Bring the footer and the buttons up to date with the state of the turn and of the chat."""
        state, turn = self._state, self.turn
        is_live, versions = state.is_writing(turn), state.conversation.tree.versions(turn)
        self._show_aids()
        if not is_live and not self._has_ended:
            self._has_ended = True
            self._show_ending()
        if len(versions) > 1 and not self.switcher:
            self.switcher = Switcher(state, turn, self.compare_with)
            self._actions.insertWidget(0, self.switcher)
            self.switcher.stackUnder(self.copy)  # screen readers follow the stacking order
        if self.switcher:
            self.switcher.refresh(comparing=self.other is not None)
        for button in self.copy, self.regenerate, self.more:
            if is_live or button.isHidden():
                button.setVisible(not is_live)
        for asking in filter(None, (self.edit, self.regenerate, self.extend)):
            asking.setEnabled(state.can_ask)
        if self.other:
            for keep in self.keep, self.other.use:
                keep.setEnabled(not state.is_writing_here)
        self.copy.setEnabled(bool(turn.reply))
        if self._card:
            self._card.show_fixes(state.can_ask and state.conversation.turns[-1:] == [turn])

    def compare_with(self, version: Turn | None) -> None:
        """Show another version of this turn beside it, or close the comparison if `version` is None."""
        if self.other:
            discard(self.other)
        self.other = OtherVersion(self._state, self.turn, version, self.compare_with) if version else None
        if self.other:
            self._columns.insertWidget(0, self.other, 1)
            self.other.stackUnder(self._heading)
            self._columns.setStretchFactor(self._own, 1)
            self._caption.setText(caption(self._state, self.turn))
            self._heading.setMinimumHeight(self.other.header_height)
        self._heading.setVisible(self.other is not None)
        self.refresh()

    def discard(self) -> None:
        discard(self)

    def mark_context(self, *, is_left_out: bool, is_first_seen: bool) -> None:
        """Say above the turn that it no longer fits the model's context, or that it is the oldest one that does."""
        text = "The model no longer sees the turns above: they do not fit its context" if is_first_seen else ""
        self.context_mark.setText("Out of context: the model no longer sees this turn" if is_left_out else text)
        self.context_mark.setVisible(is_left_out or is_first_seen)

    def highlight(self, query: str, *, is_phrase: bool = False, current: int | None = None) -> int:
        """Mark the matches of a search, and return the y position of the one that is `current`, or of the first.

        Thinking that matches is unfolded.
        """
        thinking = self.reply.thinking
        if thinking and not thinking.toggle.isChecked() and find_hits(query, thinking.text, 1, is_phrase=is_phrase):
            thinking.toggle.click()
        hits = [
            (view.mapTo(self, QPoint(0, y)).y(), number, view)
            for view in self.findChildren(TextView)
            if not (self.other and self.other.isAncestorOf(view))  # which belongs to another branch
            for number, y in enumerate(view.highlight(query, is_phrase=is_phrase))
        ]
        if not hits:
            return 0
        y, number, view = sorted(hits, key=lambda hit: hit[:2])[min(current or 0, len(hits) - 1)]
        if current is not None:
            view.highlight(query, is_phrase=is_phrase, current=number)
        return y

    def _show_aids(self) -> None:
        """Show the tool calls and the sources, which can arrive while the reply is written."""
        turn = self.turn
        if turn.rounds and not self.rounds:
            self.rounds = RoundsView(self._state, turn)
            self._own.insertWidget(self._own.indexOf(self.reply), self.rounds)
            self.rounds.stackUnder(self.reply)  # screen readers follow the stacking order
        if self.rounds:
            self.rounds.refresh()
            if not turn.reply.startswith(self.reply.text):  # what it showed has become a part of a round
                self.reply.restart()
        if turn.sources and not self.sources:
            self.sources = SourcesView(self._state.controller, turn.sources)
            self._own.insertWidget(self._own.indexOf(self.footer), self.sources)
            self.sources.stackUnder(self.footer)

    def _show_ending(self) -> None:
        state, turn, outcome = self._state, self.turn, self.turn.outcome
        self.footer.setText(" · ".join(turn_summary(turn)))
        if is_cut_short(turn):
            self.extend = Button("Continue", partial(state.extend, turn), "play-outline", "flat")
            self._actions.insertWidget(self._actions.indexOf(self.more) + 1, self.extend)
        for notice in outcome.notices if outcome else ():
            self._layout.addWidget(Label(f"Note: {notice}", "small", wrap=True))
        if outcome and outcome.status != "ok":
            self._card = offer_fixes(state, outcome, partial(state.run_of, turn), partial(state.retry, turn))
            self._layout.addWidget(self._card)
