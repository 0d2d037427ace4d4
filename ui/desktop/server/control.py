"""Switch the window's server on and off, and keep it in step with the settings."""

from __future__ import annotations  # so that naming the server's types does not import it

import asyncio
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, Signal

from engine.base import UserError, describe, off_loop, read_secret, write_secret
from ui.desktop.controller import Controller
from ui.desktop.slow_imports import import_server
from ui.server.limits import DEFAULT_HOST, DEFAULT_PORT
from ui.server.request_log import RequestLog

if TYPE_CHECKING:
    from ui.server.gateway import Usual
    from ui.server.listening import LocalServer

_KEY_FILE = "server-key.json"
_EVERY_ADDRESS = "0.0.0.0"


class ServerControl(QObject):
    changed = Signal()  # it has started, stopped or failed to start, or its key has changed
    requests_changed = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.controller, self.log = controller, RequestLog(lambda _: self.requests_changed.emit())
        self.api_key, self.problem = "", ""
        self._server: LocalServer | None = None
        self._one_at_a_time = asyncio.Lock()
        self._is_closing = False
        controller.before_closing.append(self._close)

    @property
    def url(self) -> str | None:
        """Where the server listens, or None while it is off."""
        return self._server.url if self._server else None

    @property
    def is_wanted(self) -> bool:
        return self.controller.service.settings.values.server_is_on

    def start(self) -> None:
        """Read the key, and start the server if it was on when the app was last closed."""
        self.controller.spawn(self._apply(is_unasked=True))

    def switch(self, is_on: bool) -> None:
        self.configure(server_is_on=is_on)

    def configure(self, api_key: str | None = None, **settings: object) -> None:
        """Change the key or settings. A server that runs is started again with them."""
        self.controller.remember(**settings)
        self.controller.spawn(self._apply(api_key))

    async def _apply(self, new_key: str | None = None, *, is_unasked: bool = False) -> None:
        async with self._one_at_a_time:
            await self._stop()
            self.problem = ""
            try:
                if new_key is not None:
                    await off_loop(write_secret, _KEY_FILE, new_key)
                self.api_key = await off_loop(lambda: read_secret(_KEY_FILE) or "")
                if self.is_wanted and not self._is_closing:
                    await self._start()
            except (UserError, OSError) as error:
                self.problem = describe(error)
                self.controller.remember(server_is_on=False)
                if is_unasked:
                    self.controller.problem.emit(f"The server could not be started. {self.problem}")
            self.changed.emit()

    async def _start(self) -> None:
        await import_server()
        from ui.server.access import Access
        from ui.server.listening import LocalServer

        service = self.controller.service
        settings = service.settings.values
        if settings.server_is_shared and not self.api_key:
            raise UserError("A server that other computers can reach needs an API key. Give it one in its settings.")
        access = Access(
            _EVERY_ADDRESS if settings.server_is_shared else DEFAULT_HOST,
            DEFAULT_PORT if settings.server_port is None else settings.server_port,
            self.api_key or None,
            tuple(settings.server_origins),
            tuple(settings.server_host_names),
        )
        server = await off_loop(LocalServer, service, access, self._usual, self.log)
        await server.start()
        self._server = server

    def _usual(self) -> Usual:
        from ui.server.gateway import Usual

        chat, keeps_prompts = self.controller, self.controller.service.settings.values.server_keeps_prompts
        return Usual(chat.model, chat.device, chat.context, chat.backend, chat.force, keeps_prompts)

    async def _stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop()

    async def _close(self) -> None:
        self._is_closing = True
        async with self._one_at_a_time:
            await self._stop()
