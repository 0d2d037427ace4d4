"""The window's keyboard shortcuts, the list of them that F1 shows, and the order in which Tab moves the focus."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication, QKeySequence, QShortcut
from PySide6.QtWidgets import QAbstractButton, QLayout, QScrollArea, QScrollBar, QWidget

from engine.chats import Turn
from engine.prompt import answer_of
from ui.desktop import dialogs
from ui.desktop.chat.view import ChatView
from ui.desktop.controller import Controller
from ui.desktop.preferences import set_text_size
from ui.desktop.theme import TEXT_PERCENTS, theme

Action = Callable[[], object]
# These keys are handled by individual widgets. They are named here only so that F1 lists them.
_IN_WIDGETS = {
    "Enter, Shift+Enter": "Send the message; start a new line",
    "Up": "In an empty message box, edit the last message",
    "Page Up, Page Down": "In the message box, scroll the conversation",
    "Enter, F2, Delete, Menu": "In the list of chats: open, rename, delete, show the menu",
    "Tab, Shift+Tab": "Move through every control, message and link",
}


class WindowCommands(Protocol):
    """The methods of the main window that shortcuts call."""

    def show_view(self, view: QWidget) -> None: ...
    def show_preferences(self) -> None: ...
    def escape(self) -> None: ...
    def search_chats(self) -> None: ...
    def toggle_history(self) -> None: ...
    def toggle_side_panel(self) -> None: ...


class Shortcuts:
    """Installs the window's shortcuts, and keeps a description of each for the list that F1 shows."""

    def __init__(
        self, commands: WindowCommands, chat: ChatView, controller: Controller, views: Sequence[QAbstractButton]
    ) -> None:
        """`views` are the buttons that switch between the views, in the order in which Ctrl+1, Ctrl+2... click them."""
        self._commands, self._chat, self._controller = commands, chat, controller
        self._window, self._listed, state = chat.window(), dict(_IN_WIDGETS), chat.state
        self._add("Stop the reply, cancel an edit or a search, or dismiss a banner", {"Esc": commands.escape})
        in_chat: dict[str, dict[str, Action]] = {
            "Start a new chat": {"Ctrl+N": chat.new_chat},
            "Start a temporary chat": {"Ctrl+Shift+N": state.open_temporary},
            "Find in this chat": {
                "Ctrl+F": lambda: chat.find_bar.begin() if chat.conversation.turns else commands.search_chats()
            },
            "Search all chats": {"Ctrl+Shift+F": commands.search_chats},
            "Choose collections, tools or a comparison": {"Ctrl+T": chat.composer.tools.click},
            "Go to the message box": {"Ctrl+L": chat.composer.setFocus},
            "Attach files": {"Ctrl+O": chat.composer.attach.click},
            "Regenerate the last reply": {"Ctrl+R": self._on_last_turn(state.regenerate)},
            "Continue the last reply": {"Ctrl+G": self._on_last_turn(state.extend)},
            "Copy the last reply": {"Ctrl+Shift+C": self._on_last_turn(_copy)},
            "Show the last reply's previous or next version": {
                "Alt+Left": self._on_last_turn(partial(state.step, by=-1)),
                "Alt+Right": self._on_last_turn(partial(state.step, by=1)),
            },
            "Export the chat as Markdown": {
                "Ctrl+S": self._on_last_turn(
                    lambda _: chat.chat_actions.ask_to_export(chat.conversation.chat, "markdown")
                )
            },
            "Open the chat's settings": {"Ctrl+P": chat.header.show_settings},
            "Show or hide the list of chats": {"Ctrl+B": commands.toggle_history},
        }
        for about, keys in in_chat.items():
            self._add(about, {key: partial(self._in_chat, action) for key, action in keys.items()})
        self._add("Show or hide the side panel", {"Ctrl+J": commands.toggle_side_panel})
        self._add(
            "Go to Chat, Models, Diagnostics, Lab or Server",
            {f"Ctrl+{number}": button.click for number, button in enumerate(views, 1)},
        )
        self._add(
            "Make the text larger, smaller, or its normal size",
            {"Ctrl++": partial(self._zoom, 1), "Ctrl+-": partial(self._zoom, -1), "Ctrl+0": partial(self._zoom, 0)},
        )
        QShortcut(QKeySequence("Ctrl+="), self._window, partial(self._zoom, 1))  # the + key, pressed without Shift
        self._add("Open the app's settings", {"Ctrl+,": commands.show_preferences})
        self._add("List the shortcuts", {"F1": self.show_list})

    def show_list(self) -> None:
        dialogs.show_facts(self._window, "Keyboard shortcuts", self._listed)

    def _add(self, about: str, keys: dict[str, Action]) -> None:
        self._listed[", ".join(keys)] = about
        for key, action in keys.items():
            QShortcut(QKeySequence(key), self._window, action)

    def _in_chat(self, action: Action) -> None:
        """Switch to the Chat view if another one is showing, and then run the action."""
        if not self._chat.isVisible():
            self._commands.show_view(self._chat)
        action()

    def _on_last_turn(self, action: Callable[[Turn], object]) -> Action:
        return lambda: (turns := self._chat.conversation.turns) and action(turns[-1])

    def _zoom(self, steps: int) -> None:
        """Make the text one size larger (1) or smaller (-1), or reset it to 100% (0)."""
        index = min(max(0, TEXT_PERCENTS.index(theme().text_percent) + steps), len(TEXT_PERCENTS) - 1)
        set_text_size(self._controller, TEXT_PERCENTS[index] if steps else 100)


def move_focus(window: QWidget, step: int) -> None:
    """Move the keyboard focus to the next (1) or the previous (-1) widget, in the order of the layouts.

    Qt's own Tab order is the order in which widgets were created. That would jump about in a chat, because a turn's
    widgets are created only when it scrolls into view.
    """
    focus = window.focusWidget()
    stops = [widget for widget in _in_reading_order(window) if widget is focus or _takes_tab(widget)]
    target = stops[(stops.index(focus) + step if focus in stops else 0) % len(stops)]
    target.setFocus(Qt.FocusReason.TabFocusReason if step > 0 else Qt.FocusReason.BacktabFocusReason)
    for area in window.findChildren(QScrollArea):
        if area is not target and area.isAncestorOf(target):
            area.ensureWidgetVisible(target)


def _takes_tab(widget: QWidget) -> bool:
    return bool(widget.focusPolicy() & Qt.FocusPolicy.TabFocus) and widget.isEnabled() and not widget.focusProxy()


def _in_reading_order(widget: QWidget) -> Iterator[QWidget]:
    yield widget
    placed = list(_widgets_in(layout)) if (layout := widget.layout()) else []
    others = [child for child in widget.children() if isinstance(child, QWidget) and child not in placed]
    for child in *placed, *sorted(others, key=lambda child: (child.y(), child.x())):
        if child.isVisible() and not child.isWindow() and not isinstance(child, QScrollBar):
            yield from _in_reading_order(child)


def _widgets_in(layout: QLayout) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count()))):
        if widget := item.widget():
            yield widget
        elif inner := item.layout():
            yield from _widgets_in(inner)


def _copy(turn: Turn) -> None:
    QGuiApplication.clipboard().setText(answer_of(turn.reply, turn.began_in_thinking))
