"""The composer's Tools button, which turns collections and tool servers on for the chat, and their chips."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QMenu

from engine import chats, prompt
from engine.base import off_loop
from ui.desktop import dialogs
from ui.desktop.aids.indexing import Indexing
from ui.desktop.chat.attachment_chips import ChipRow
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import Button, Label, add_action, pop_up, set_tooltip

Kind = Literal["collections", "tool_servers"]
_NAME_PIXELS = 200


class ToolsButton(Button):
    def __init__(self, state: ChatState, toggle_comparison: Callable[[], None]) -> None:
        super().__init__("Tools", lambda: state.controller.spawn(self._show_menu()), "toolbox-outline", "flat")
        set_tooltip(self, "Search a folder of documents, let the model call tools, or compare two replies.")
        self._state, self._toggle_comparison = state, toggle_comparison
        self.indexing, self.chips = Indexing(state.controller), ChipRow()
        self.details: dict[str, Label] = {}  # beside the name of each collection that is on
        self._shown: object = (), ()
        state.changed.connect(self._show_chips)
        self.indexing.progressed.connect(self._show_progress)

    def turn(self, kind: Kind, name: str, is_on: bool = True) -> None:
        """Turn a collection or a tool server on or off for the open chat."""

        def changed(settings: chats.ChatSettings) -> chats.ChatSettings:
            others = [each for each in getattr(settings, kind) if each.casefold() != name.casefold()]
            return replace(settings, **{kind: (*others, *[name] * is_on)})

        self._state.adjust(changed)

    async def take_folder(self, folder: Path) -> None:
        """Attach a folder's files. If they are too many, make it a collection and turn that on."""
        if (files := await off_loop(prompt.files_to_attach, folder)) is None:
            self.turn("collections", (await self.indexing.add(folder)).name)
        else:
            self._state.attach(files)

    def show_collections(self) -> None:
        from ui.desktop.aids.collections_dialog import CollectionsDialog  # which imports numpy

        dialogs.show(CollectionsDialog(self.indexing, lambda each: self.turn("collections", each.name), self.window()))

    def show_servers(self) -> None:
        from ui.desktop.aids.servers_dialog import ServersDialog  # few users need it

        dialogs.show(ServersDialog(self._state.controller, partial(self.turn, "tool_servers"), self.window()))

    async def _show_menu(self) -> None:
        def fill(menu: QMenu) -> None:
            self._list(menu, "collections", "Search {}", [each.name for each in self.indexing.collections])
            add_action(menu, "Collections of documents…", self.show_collections)
            menu.addSeparator()
            self._list(menu, "tool_servers", "Use {}", [each.name for each in servers])
            add_action(menu, "Tool servers (MCP)…", self.show_servers)
            menu.addSeparator()
            is_possible, is_on = bool(self._state.controller.model), bool(self._state.rival)
            add_action(menu, "Compare two replies", self._toggle_comparison, enabled=is_possible, checked=is_on)

        await self.indexing.read()
        servers = await off_loop(self._state.controller.service.toolbox.servers.all)
        pop_up(self.window(), self.mapToGlobal(self.rect().topLeft()), fill, upwards=True)

    def _list(self, menu: QMenu, kind: Kind, text: str, names: list[str]) -> None:
        chosen = [each.casefold() for each in getattr(self._state.conversation.chat.settings, kind)]
        for name in names:
            is_on = name.casefold() in chosen
            add_action(menu, text.format(name), partial(self.turn, kind, name, not is_on), checked=is_on)

    def _show_chips(self) -> None:
        settings = self._state.conversation.chat.settings
        if self._shown == (shown := (settings.collections, settings.tool_servers)):
            return
        self._shown, self.details = shown, {name: Label(role="small") for name in settings.collections}
        self.chips.empty()
        for name, detail in self.details.items():
            opener = Button(self._short(name), self.show_collections, "folder-search-outline", "flat")
            self.chips.add(opener, detail, f"Stop searching {name}", partial(self.turn, "collections", name, False))
        for name in settings.tool_servers:
            opener = Button(self._short(name), self.show_servers, "wrench-outline", "flat")
            self.chips.add(opener, Label(), f"Stop using {name}", partial(self.turn, "tool_servers", name, False))
        self._show_progress()

    def _show_progress(self) -> None:
        for name, label in self.details.items():
            progress, summary = self.indexing.progress.get(name), self.indexing.summaries.get(name)
            if progress:
                label.setText(f"indexing {progress.done:,} of {progress.total:,}")
            else:
                label.setText(summary.in_words() if summary else "")

    def _short(self, name: str) -> str:
        return self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideRight, _NAME_PIXELS)
