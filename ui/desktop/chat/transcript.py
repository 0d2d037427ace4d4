"""The transcript: the scrolling area that shows the turns of the open chat.

To keep long chats fast, only the turns near the viewport have widgets, and the heights of the others are estimated. The
scroll position is kept as a turn and an offset into it, so the text stays still when an estimate is replaced by a
measured height.
"""

import bisect
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import shiboken6
from PySide6.QtCore import QEvent, QObject, QPoint, Qt, Signal
from PySide6.QtGui import QResizeEvent, QShowEvent
from PySide6.QtWidgets import QScrollArea, QWidget

from engine.chats import Turn
from ui.desktop.chat.backlog import backlog
from ui.desktop.widgets import PAGE_WIDTH, column, frame

if TYPE_CHECKING:
    from ui.desktop.chat.turn_view import TurnView

_AT_BOTTOM_PIXELS = 12
_MARGIN, _GAP, _BAR_WIDTH = 24, 14, 12
_AHEAD_PIXELS = 300  # turns get their widgets when they are this close to the viewport
_PROBES = 3, 6, 9  # how far down the viewport, in tenths, to look for drawn text that should stay still
_MOST_VIEWS = 16  # beyond this many, the widgets of the farthest turns are deleted


class Transcript(QScrollArea):
    """Shows a list of turns. It scrolls along with a growing reply only while the reader is at the bottom."""

    view_built = Signal(int, object)  # the turn's index in the list, and its new TurnView

    def __init__(self, make_view: Callable[[Turn], "TurnView"]) -> None:
        super().__init__()
        self.setObjectName("page")
        self.setAccessibleName("Conversation")
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._make_view = make_view
        self.held: TurnView | None = None  # the view whose reply is being written: see `hold`
        self._turns: list[Turn] = []
        self._views: dict[int, TurnView] = {}
        self._heights: list[int] = []
        self._anchor: tuple[int, int] | None = None  # a turn's index and an offset, or None to stay at the bottom
        self._landmark: tuple[QWidget, int] | None = None  # a widget on the screen, and its y position in its turn
        self._sought: Callable[[], None] | None = None  # repeats the last `reveal`, once its turn is drawn in full
        self._is_arranging = False
        self._content, self.below = QWidget(), column(spacing=_GAP)  # `below` holds cards that belong to no turn
        self._below = frame(self.below)
        self._below.setParent(self._content)
        self.setWidget(self._content)
        self.verticalScrollBar().valueChanged.connect(self._on_scrolled)
        backlog().ran.connect(self._on_drawn)
        backlog().emptied.connect(self._on_all_drawn)

    @property
    def views(self) -> dict[int, "TurnView"]:
        """The views that exist at the moment, in order, keyed by the index of their turn."""
        return dict(sorted(self._views.items()))

    def show_turns(self, turns: list[Turn]) -> None:
        """Show these turns. The views of the leading turns that have not changed are kept."""
        same = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(self._turns, turns, strict=False))
        )
        for index in [index for index in self._views if index >= same]:
            self._drop(index)
        self._turns, self._heights[same:] = turns, map(self._estimate, turns[same:])
        self._arrange()

    def hold(self, view: "TurnView | None") -> None:
        """Keep a view alive while its reply is written, even if it scrolls away or another chat is opened.

        Pass None to release it.
        """
        if self.held and self.held not in self._views.values():
            self.held.discard()
        self.held = view
        if view:
            view.setParent(self._content)

    def follow(self) -> None:
        """Scroll to the bottom, and stay there as the conversation grows."""
        self._anchor = self._landmark = self._sought = None
        self._arrange()

    def turn_page(self, direction: int) -> None:
        """Scroll up (-1) or down (1) by nearly the height of the viewport."""
        bar = self.verticalScrollBar()
        bar.setValue(bar.value() + direction * bar.pageStep() * 9 // 10)

    def reveal(self, turn: Turn, find: Callable[["TurnView"], int] = lambda _: 0) -> None:
        """Scroll to a turn. `find` gets the turn's view, and returns the y position in it that must be visible."""
        index = self._turns.index(turn)
        self._anchor, self._landmark = (index, -_GAP), None
        self._arrange()
        if index in self._views:
            self._anchor = index, max(-_GAP, find(self._views[index]) - self.viewport().height() // 3)
            self._landmark = None
            self._arrange()
        self._sought = (lambda: self.reveal(turn, find) if turn in self._turns else None) if backlog().jobs else None

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.LayoutRequest and watched is self.widget():  # a turn's height has changed
            self._arrange()
        return super().eventFilter(watched, event)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._is_arranging, was_arranging = True, self._is_arranging  # so that this is not taken for scrolling
        super().resizeEvent(event)
        self._is_arranging = was_arranging
        self._arrange()

    def showEvent(self, event: QShowEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        """Build the views near the viewport, place all views, and scroll to the anchor."""
        if self._is_arranging or not self.isVisible():
            return
        self._is_arranging = True
        try:
            width = min(PAGE_WIDTH, self.width()) - 2 * _MARGIN
            below = max(0, self.below.totalHeightForWidth(width)) if self.below.count() else 0
            for index, view in self._views.items():
                self._heights[index] = _measure(view, width)
            tops, position = self._build_around_viewport(width, below)
            left = (self.width() - width) // 2
            for index, view in self._views.items():
                view.setGeometry(left, tops[index], width, self._heights[index] - _GAP)
            self._below.setGeometry(left, tops[-1], width, below)
            self._content.resize(self.width() - _BAR_WIDTH, tops[-1] + below)
            self.verticalScrollBar().setValue(position + self._follow_landmark())
        finally:
            self._is_arranging = False

    def _follow_landmark(self) -> int:
        """Move the anchor with the text on the screen, and return by how much.

        That text moves within its turn when a page above it is drawn, or has its formulas typeset.
        """
        landmark, self._landmark, moved = self._landmark, None, 0
        if not self._anchor or not (view := self._views.get(self._anchor[0])):
            return 0
        if landmark and shiboken6.isValid(landmark[0]) and view.isAncestorOf(landmark[0]):
            moved = landmark[0].mapTo(view, QPoint()).y() - landmark[1]
        self._anchor = self._anchor[0], self._anchor[1] + moved
        probes = (view.childAt(view.width() // 2, self._anchor[1] + self.height() * tenths // 10) for tenths in _PROBES)
        if found := next((each for each in probes if each and each.parentWidget() not in backlog().jobs), None):
            self._landmark = found, found.mapTo(view, QPoint()).y()
        return moved

    def _build_around_viewport(self, width: int, below: int) -> tuple[list[int], int]:
        """Build the views that are missing near the viewport, and drop distant ones if there are too many.

        Return the y position of each turn followed by that of the end of the last one, and the scroll position.
        """
        height, count = self.viewport().height(), len(self._turns)
        while True:
            tops = self._tops()
            end = max(0, tops[-1] + below - height)
            centre = min(self._anchor[0], count) if self._anchor else count
            position = max(0, min(end, tops[centre] + self._anchor[1])) if self._anchor else end
            first = max(0, bisect.bisect(tops, position - _AHEAD_PIXELS) - 1)
            near = range(first, min(count, bisect.bisect(tops, position + height + _AHEAD_PIXELS)))
            if not (missing := [index for index in near if index not in self._views]):
                break
            self._build(min(missing, key=lambda index: abs(index - centre)), width)
        spare = sorted((index for index in self._views if index not in near), key=lambda index: -abs(index - centre))
        for index in spare[: max(0, len(self._views) - _MOST_VIEWS)]:
            self._drop(index)
        return tops, position

    def _build(self, index: int, width: int) -> None:
        turn = self._turns[index]
        view = self._views[index] = self.held if self.held and self.held.turn is turn else self._make_view(turn)
        if view is not self.held:
            view.setParent(self._content)
        for each in *self.views.values(), self._below:  # screen readers follow the stacking order
            each.raise_()
        view.resize(width, self._heights[index])
        view.show()
        _settle(view)
        self._heights[index] = _measure(view, width)
        self.view_built.emit(index, view)

    def _drop(self, index: int) -> None:
        view = self._views.pop(index)
        if view.isAncestorOf(self.window().focusWidget()):
            self.setFocus()  # or else Qt would pass the focus on, and scroll to wherever that is
        view.hide()
        if view is not self.held:
            view.discard()

    def _tops(self) -> list[int]:
        return list(itertools.accumulate(self._heights, initial=_GAP))

    def _estimate(self, turn: Turn) -> int:
        lines = sum(text.count("\n") * 0.7 + len(text) / 110 + 1 for text in (turn.prompt, turn.reply))
        return int(lines * self.fontMetrics().lineSpacing() * 1.25) + 90

    def _on_scrolled(self, value: int) -> None:
        if self._is_arranging:
            return
        tops = self._tops()
        index = max(0, bisect.bisect(tops, value) - 1)
        is_at_bottom = value >= self.verticalScrollBar().maximum() - _AT_BOTTOM_PIXELS
        self._anchor = None if is_at_bottom else (index, value - tops[index])
        self._landmark = self._sought = None
        self._arrange()

    def _on_drawn(self, part: QWidget) -> None:
        """Make room for a page's real height at once. Qt would take a pass for each layout, and the text would jump."""
        if part.isVisible() and self._content.isAncestorOf(part):
            while (parent := part.parentWidget()) and part is not self._content:
                if layout := part.layout():
                    layout.activate()
                part = parent
            self._arrange()

    def _on_all_drawn(self) -> None:
        sought, self._sought = self._sought, None
        if sought:
            sought()


def _settle(view: QWidget) -> None:
    """Lay out a widget and its children now, innermost first.

    Left to itself, Qt would take several passes over this, and the text would jump at each.
    """
    for part in reversed([view, *view.findChildren(QWidget)]):
        if layout := part.layout():
            layout.activate()


def _measure(view: QWidget, width: int) -> int:
    """Return the height that a view needs at this width, with the gap below it."""
    if view.width() != width:
        view.resize(width, view.height())
        _settle(view)
    return (view.heightForWidth(width) if view.hasHeightForWidth() else view.sizeHint().height()) + _GAP
