"""The dialog that lists the tool servers, and adds, imports, checks and removes them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QMenu, QWidget

from engine import chats
from engine.base import off_loop
from engine.chats import Server
from ui.desktop import dialogs
from ui.desktop.aids.list_dialog import ListDialog
from ui.desktop.aids.server_form import ServerForm, target_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Icon, Label, MenuButton, ShortenedLabel, add_action, column, frame, row

_ABOUT = (
    "A tool server (MCP) gives a model tools, such as a web search or your files. Turn one on under Tools, for each "
    "chat. Every call waits for your approval, unless you always allow that tool."
)
_NAMED_TOOLS = 12


class ServersDialog(ListDialog):
    def __init__(self, controller: Controller, on_added: Callable[[str], object], parent: QWidget) -> None:
        add = Button("Add a server…", lambda: self.edit(Server(name="")), role="primary")
        choose = Button("Import mcp.json…", lambda: dialogs.choose_file(self, "Choose an mcp.json", self.import_file))
        super().__init__(controller, parent, "Tool servers", _ABOUT, add, choose)
        self._toolbox, self._on_added = controller.service.toolbox, on_added
        self._states: dict[str, str] = {}  # of the servers that are being checked, or have failed
        self.begin(self._refresh)

    def edit(self, before: Server) -> None:
        async def save(server: Server) -> None:
            await off_loop(self._toolbox.servers.add, server, may_replace=bool(before.name))
            if not before.name:
                self._on_added(server.name)
            self.begin(partial(self._check, server.name))

        dialogs.show(ServerForm(self.controller, before, save, self))

    def import_file(self, path: Path) -> None:
        async def work() -> None:
            self.message.say(await off_loop(lambda: chats.import_servers(self._toolbox.servers, path).summary()))
            await self._refresh()

        self.begin(work)

    async def _check(self, name: str) -> None:
        """Start a server anew, to list its tools."""
        self._states[name] = "Starting…"
        await self._refresh()
        await self._toolbox.end(name)
        self._states[name] = (await self._toolbox.offer([name])).problems.get(name, "")
        await self._refresh()

    async def _remove(self, name: str) -> None:
        await off_loop(self._toolbox.servers.remove, name)
        await self._refresh()
        await self._toolbox.end(name)

    async def _ask_again(self, name: str) -> None:
        await off_loop(self._toolbox.servers.ask_again, name)
        await self._refresh()

    async def _refresh(self) -> None:
        self.show_cards([self._card(server) for server in await off_loop(self._toolbox.servers.all)])

    def _card(self, server: Server) -> QWidget:
        name, target = ShortenedLabel("strong"), ShortenedLabel("small")
        name.setText(server.name)
        target.setText(target_of(server))
        more = len(server.tools) - _NAMED_TOOLS
        tools = ", ".join(server.tools[:_NAMED_TOOLS]) + (f", and {more} more" if more > 0 else "")
        lines = [self._states.get(server.name) or (f"Tools: {tools}" if tools else "It has not listed any tools yet.")]
        lines += [f"Always allowed: {', '.join(server.always_allowed)}"] * bool(server.always_allowed)
        menu = MenuButton(f"Actions for {server.name}", partial(self._fill_menu, server))
        heading = row(Icon("wrench-outline"), name, menu)
        return frame(column(heading, target, Label("\n".join(lines), wrap=True), spacing=4, margins=12), "card")

    def _fill_menu(self, server: Server, menu: QMenu) -> None:
        add_action(menu, "Edit…", partial(self.edit, server))
        for text, work, is_possible in (
            ("Start it and list its tools", self._check, True),
            ("Ask before every call again", self._ask_again, bool(server.always_allowed)),
            ("Remove", self._remove, True),
        ):
            add_action(menu, text, partial(self.begin, partial(work, server.name)), enabled=is_possible)
