"""A reply that grows: its thinking, folded, and its answer, in pages."""

import time

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QLayout, QWidget

from engine.prompt import split_thinking
from ui.desktop.chat import paging
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.widgets import Button, column, frame, row

# Drawing takes processor time from the worker, so it gets a small share, however much one frame costs.
_SHORTEST_FRAME_MS, _FRAME_TO_COST = 120, 30
_LONGEST_FRAME_MS, _LEAST_FRAME_TO_COST = 250, 4
_MOST_FRAME_CHARACTERS = 400  # more at once, from a very fast model, would make one frame long


class _Pages(QWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.pages: list[MarkdownPage] = []
        self._name = name
        self._settled = self._lead = ""  # the text of every page but the last, and what that one begins with
        self._layout = column(spacing=0)
        # It grows first. Otherwise each frame would squeeze all pages into the old height, and then move them back.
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
    """Tokens are gathered and shown a frame at a time."""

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
        self.text += text
        self._is_growing = True
        if not text or not self.isVisible():
            return
        if len(self.text) - self._drawn_characters > _MOST_FRAME_CHARACTERS and self._frame_ms <= _LONGEST_FRAME_MS:
            self._frame.start(0)
        elif not self._frame.isActive():
            self._frame.start(self._frame_ms)

    def flush(self) -> None:
        """The text is whole."""
        self._is_growing = False
        self._draw()

    def showEvent(self, event: QShowEvent) -> None:
        """Text is first drawn now: any earlier, it would be laid out for the wrong width."""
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
            # A block that could not be paged is drawn less often still.
            self._frame_ms = int(max(usual_ms, _LEAST_FRAME_TO_COST * cost_ms))
