"""The widgets for switching between the versions of a turn, and for comparing two of them.

A turn gets another version each time it is edited, regenerated or continued.
"""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QFrame, QWidget

from engine.chats import Turn, turn_summary
from ui.desktop.chat.reply_view import ReplyView
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import Button, Dropdown, IconButton, Label, column, row

Compare = Callable[[Turn | None], None]
_QUOTED_CHARACTERS = 300


def caption(state: ChatState, turn: Turn) -> str:
    """Return the label of a version, such as "2/3 · model + adapter"."""
    versions, request = state.conversation.tree.versions(turn), turn.request
    adapter = f" + {request.adapter}" if request.adapter else ""
    is_shared = all(each.request.device == request.device for each in versions)
    device = "" if is_shared or not (used := turn.outcome and turn.outcome.device) else f" · {used.name} ({used.id})"
    place = [each.id for each in versions].index(turn.id) + 1
    return f"{place}/{len(versions)} · {request.model}{adapter}{device}"


class Switcher(QWidget):
    """The "2/3" control under a reply, which steps through its versions and opens a comparison."""

    def __init__(self, state: ChatState, turn: Turn, compare_with: Compare) -> None:
        super().__init__()
        self._state, self._turn, self._compare_with = state, turn, compare_with
        self.previous = IconButton("Previous version", "chevron-left", partial(state.step, turn, -1))
        self.next = IconButton("Next version", "chevron-right", partial(state.step, turn, 1))
        self.position = Label(role="caption")
        self.compare = IconButton("Compare side by side", "view-split-vertical", self._on_compare_clicked)
        self.compare.setCheckable(True)
        self.setLayout(row(self.previous, self.position, self.next, self.compare, spacing=0, margins=(0, 0, 6, 0)))

    def refresh(self, *, comparing: bool) -> None:
        versions, is_free = self._state.conversation.tree.versions(self._turn), not self._state.is_writing_here
        number = versions.index(self._turn) + 1
        self.position.setText(f"{number}/{len(versions)}")
        self.position.setAccessibleName(f"Version {number} of {len(versions)}")
        self.previous.setEnabled(is_free and number > 1)
        self.next.setEnabled(is_free and number < len(versions))
        self.compare.setChecked(comparing)
        if len(versions) == 1:
            self.hide()

    def _on_compare_clicked(self) -> None:
        versions = self._state.conversation.tree.versions(self._turn)
        index = versions.index(self._turn)
        self._compare_with(versions[index - 1 if index else 1] if self.compare.isChecked() else None)


class OtherVersion(QFrame):
    """The card that shows `version` beside the version that is `shown`, with a dropdown to choose another."""

    def __init__(self, state: ChatState, shown: Turn, version: Turn, compare_with: Compare) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self.reply = ReplyView(version.reply, lambda: version.began_in_thinking)
        self.footer = Label(" · ".join(turn_summary(version)), "small", wrap=True)
        versions, choice = state.conversation.tree.versions(shown), Dropdown("Version to compare with", 6)
        others = [each for each in versions if each is not shown]
        choice.addItems([caption(state, each) for each in others])
        choice.setCurrentIndex(others.index(version))
        choice.activated.connect(lambda index: compare_with(others[index]))
        self.use = Button("Keep this", partial(state.show, version), "check", "flat")
        header = row(
            choice, self.use, IconButton("Close the comparison", "close", lambda: compare_with(None)), spacing=2
        )
        header.setStretch(0, 1)
        self.header_height = choice.sizeHint().height() + 11  # with the margins, to line the two replies up
        asked = version.prompt[:_QUOTED_CHARACTERS] + ("…" if len(version.prompt) > _QUOTED_CHARACTERS else "")
        difference = [Label(f"In reply to: {asked}", "small", wrap=True)] if version.prompt != shown.prompt else []
        self.setLayout(column(header, *difference, self.reply, self.footer, None, margins=10))
