"""The widget that shows a reply as it streams: the model's thinking, folded away, and then its answer."""

import time
from collections.abc import Callable

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from engine.prompt import split_thinking
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.chat.page_column import PageColumn, discard
from ui.desktop.widgets import Button, column, frame, row

# Drawing takes processor time from the worker, so the pause between frames grows with the time that a frame takes.
# It is 30 times that cost, kept between 120 and 250 ms, but never less than 4 times the cost.
_SHORTEST_FRAME_MS, _FRAME_TO_COST = 120, 30
_LONGEST_FRAME_MS, _LEAST_FRAME_TO_COST = 250, 4
_MOST_FRAME_CHARACTERS = 400  # with this much new text, from a very fast model, draw early to keep the frame short


class Thinking(QWidget):
    """Shows what a reasoning model wrote before its answer, behind a button that unfolds it."""

    def __init__(self) -> None:
        super().__init__()
        self.text, self._is_over = "", True
        self.toggle, self.body = Button("", self._on_toggled, role="flat"), PageColumn("Thinking")
        self.toggle.setCheckable(True)
        self._frame = frame(column(self.body, margins=(12, 4, 0, 0)), "quote")
        self.setLayout(column(row(self.toggle, None), self._frame, spacing=4))
        self._frame.hide()

    def show_thinking(self, text: str, *, is_over: bool) -> None:
        if (text, is_over) != (self.text, self._is_over):
            self.text, self._is_over = text, is_over
            self._on_toggled()

    def _on_toggled(self) -> None:
        unfolded, words = self.toggle.isChecked(), len(self.text.split())
        label = f"{'Thought' if self._is_over else 'Thinking…'} · {words:,} word{'' if words == 1 else 's'}"
        self.toggle.present(label, "chevron-down" if unfolded else "chevron-right")
        self._frame.setVisible(unfolded)
        if unfolded:
            self.body.show_text(self.text, growing=not self._is_over)


class ReplyView(QWidget):
    """Shows one reply. Tokens that arrive are collected, and drawn together a few times a second."""

    def __init__(self, text: str = "", began_in_thinking: Callable[[], bool | None] = lambda: None) -> None:
        """`began_in_thinking` is asked at each frame, because a reply's Outcome comes only with its first token."""
        super().__init__()
        self.text, self._began_in_thinking = text, began_in_thinking
        self.thinking: Thinking | None = None
        self._answer = PageColumn("Reply")
        self._layout = column(self._answer, spacing=6)
        self.setLayout(self._layout)
        self._drawn_characters, self._is_growing = 0, False
        self._frame_ms = 0  # the first word shows at once
        self._frame = QTimer(self, singleShot=True)
        self._frame.timeout.connect(self._draw)

    @property
    def pages(self) -> list[MarkdownPage]:
        return self._answer.pages

    def append(self, text: str) -> None:
        """Add text to the reply. It is drawn with the next frame."""
        self.text += text
        self._is_growing = True
        if not text or not self.isVisible():
            return
        if len(self.text) - self._drawn_characters > _MOST_FRAME_CHARACTERS and self._frame_ms <= _LONGEST_FRAME_MS:
            self._frame.start(0)
        elif not self._frame.isActive():
            self._frame.start(self._frame_ms)

    def restart(self) -> None:
        """Empty the view, for a reply that begins anew."""
        self.text = ""
        if self.thinking:
            discard(self.thinking)
        self.thinking = None
        self._draw()

    def flush(self) -> None:
        """Draw the reply in its final form. Call this when no more text will come."""
        self._is_growing = False
        self._draw()

    def showEvent(self, event: QShowEvent) -> None:
        """Draw the text that is waiting. Before the widget is shown, it would be laid out for the wrong width."""
        if self._drawn_characters < len(self.text):
            self._draw()

    def _draw(self) -> None:
        self._frame.stop()
        self._drawn_characters, started_s = len(self.text), time.perf_counter()
        thinking, answer, is_thinking = split_thinking(
            self.text, self._began_in_thinking(), is_growing=self._is_growing
        )
        if thinking and not self.thinking:
            self.thinking = Thinking()
            self._layout.insertWidget(0, self.thinking)
            self.thinking.stackUnder(self._answer)  # screen readers follow the stacking order
        if self.thinking:
            self.thinking.show_thinking(thinking, is_over=not (is_thinking and self._is_growing))
        self._answer.show_text(answer, growing=self._is_growing)
        if self.text.strip():
            cost_ms = 1000 * (time.perf_counter() - started_s)
            usual_ms = min(_LONGEST_FRAME_MS, max(_SHORTEST_FRAME_MS, _FRAME_TO_COST * cost_ms))
            # On a slow computer the pause may exceed the limit, so that drawing never takes most of the time.
            self._frame_ms = int(max(usual_ms, _LEAST_FRAME_TO_COST * cost_ms))
