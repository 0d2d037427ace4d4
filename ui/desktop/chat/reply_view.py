"""The widget that shows a reply as it streams: the model's thinking, folded away, and then its answer."""

import time

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QLayout, QWidget

from engine.prompt import split_thinking
from ui.desktop.chat import paging
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.widgets import Button, column, frame, row

# Drawing takes processor time from the worker, so the pause between frames grows with the time that a frame takes.
# It is 30 times that cost, kept between 120 and 250 ms, but never less than 4 times the cost.
_SHORTEST_FRAME_MS, _FRAME_TO_COST = 120, 30
_LONGEST_FRAME_MS, _LEAST_FRAME_TO_COST = 250, 4
_MOST_FRAME_CHARACTERS = 400  # with this much new text, from a very fast model, draw early to keep the frame short


class _Pages(QWidget):
    """Shows Markdown as a column of MarkdownPages. When the text grows, only the last page is drawn again."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.pages: list[MarkdownPage] = []
        self._name = name
        self._settled = self._lead = ""  # the text of all finished pages, and the Cut.lead of the last page
        self._layout = column(spacing=0)
        # This makes the widget grow before its pages are placed. Otherwise each frame would squeeze all pages into
        # the old height, and then move them back.
        self._layout.setVerticalSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        self.setLayout(self._layout)

    def show_markdown(self, text: str, *, growing: bool) -> None:
        if not text.strip() or not text.startswith(self._settled):
            self._clear()
        if not text.strip():
            return
        page = self.pages[-1] if self.pages else self._add_page()
        while cut := paging.next_cut(tail := self._lead + text[len(self._settled) :]):
            following = self._add_page()
            if cut.in_code:
                page.join(following)
            page.show_markdown(tail[: cut.at])
            self._settled, self._lead, page = self._settled + tail[len(self._lead) : cut.at], cut.lead, following
        page.show_markdown(tail, growing=growing)
        self._layout.activate()

    def _add_page(self) -> MarkdownPage:
        self.pages.append(page := MarkdownPage(self._name))
        self._layout.addWidget(page)
        page.show()
        return page

    def _clear(self) -> None:
        for page in self.pages:
            page.hide()
            page.deleteLater()
        self.pages, self._settled, self._lead = [], "", ""


class Thinking(QWidget):
    """Shows what a reasoning model wrote inside <think>, behind a button that unfolds it."""

    def __init__(self) -> None:
        super().__init__()
        self.text, self._is_over = "", True
        self.toggle, self.body = Button("", self._on_toggled, role="flat"), _Pages("Thinking")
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
            self.body.show_markdown(self.text, growing=not self._is_over)


class ReplyView(QWidget):
    """Shows one reply. Tokens that arrive are collected, and drawn together a few times a second."""

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self.text = text
        self.thinking: Thinking | None = None
        self._answer = _Pages("Reply")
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
        thinking, answer, is_thinking = split_thinking(self.text)
        if thinking and not self.thinking:
            self.thinking = Thinking()
            self._layout.insertWidget(0, self.thinking)
        if self.thinking:
            self.thinking.show_thinking(thinking, is_over=not (is_thinking and self._is_growing))
        self._answer.show_markdown(answer, growing=self._is_growing)
        if self.text.strip():
            cost_ms = 1000 * (time.perf_counter() - started_s)
            usual_ms = min(_LONGEST_FRAME_MS, max(_SHORTEST_FRAME_MS, _FRAME_TO_COST * cost_ms))
            # A huge block that could not be split into pages is slow to draw, so its pause may exceed the limit.
            self._frame_ms = int(max(usual_ms, _LEAST_FRAME_TO_COST * cost_ms))
