"""The bar above the transcript, with the open chat's title, its settings and its menu."""

from collections.abc import Callable

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QFrame, QMenu

from engine.chats import Chat, ChatSettings
from ui.desktop import dialogs
from ui.desktop.chat.actions import ChatActions
from ui.desktop.chat.settings_dialog import SettingsDialog
from ui.desktop.chat.state import ChatState
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, IconButton, Label, MenuButton, ShortenedLabel, add_action, row

_ROOM_FOR_WORDS = 480  # in a narrower header, the settings button has only its icon


class Header(QFrame):
    def __init__(
        self,
        state: ChatState,
        chat_actions: ChatActions,
        on_fold: Callable[[], None],
        on_new: Callable[[], None],
        on_find: Callable[[], None],
    ) -> None:
        super().__init__()
        self.setObjectName("chatHeader")
        self._state, self._chat_actions, self._on_find = state, chat_actions, on_find
        self.title, self.unsaved = ShortenedLabel("strong"), Label("Not being saved", "alarm")
        self.unsaved.hide()
        fold = IconButton("Show or hide the list of chats", "dock-left", on_fold)
        self.new_chat = IconButton("New chat", "plus", on_new)
        self.settings = Button("", self.show_settings, role="flat")
        self.more = MenuButton("More actions for this chat", self._fill_menu)
        self.setLayout(
            row(
                fold,
                self.new_chat,
                self.title,
                self.unsaved,
                self.settings,
                self.more,
                spacing=4,
                margins=(10, 6, 12, 6),
            )
        )
        state.changed.connect(self._refresh)

    @property
    def stored_chat(self) -> Chat | None:
        """The open chat, or None if it has no message yet and so is not in the history."""
        return chat if (chat := self._state.conversation.chat).turns else None

    def show_settings(self) -> None:
        dialogs.show(SettingsDialog(self._state, self.window()))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._refresh()

    def _fill_menu(self, menu: QMenu) -> None:
        add_action(menu, "Find in this chat", self._on_find, enabled=self.stored_chat is not None)
        self._chat_actions.fill_menu(self.stored_chat, menu)

    def _refresh(self) -> None:
        chat = self._state.conversation.chat
        is_temporary = self._state.conversation.is_temporary
        self.title.setText("Temporary chat" if is_temporary else chat.title if chat.turns else "New chat")
        self.unsaved.setText("Gone when you leave it" if is_temporary else "Not being saved")
        self.unsaved.setVisible(is_temporary or not self._state.is_saved)
        name = "Chat settings" + ("" if chat.settings.as_preset() == ChatSettings() else " (changed)")
        self.settings.present(name if self.width() >= theme().widened(_ROOM_FOR_WORDS) else "", "tune-variant")
        self.settings.describe(name)
