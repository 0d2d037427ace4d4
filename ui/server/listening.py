"""Open the server's socket, and run uvicorn on the event loop that is running already, be it the window's."""

import asyncio
import errno
import socket
import sys
from collections.abc import Callable

import uvicorn
from uvicorn.lifespan.off import LifespanOff

from engine.base import UserError, off_loop
from engine.service import Service
from ui.server.access import Access
from ui.server.front import Front
from ui.server.gateway import Gateway, Usual
from ui.server.request_log import RequestLog

_GOODBYE_S = 2  # for the clients to take their last error
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # each with the address that this computer reaches it at


class LocalServer:
    """One run of the server, from `start` to `stop`."""

    def __init__(self, service: Service, access: Access, usual: Callable[[], Usual], log: RequestLog) -> None:
        self.access, self.gateway, self._service = access, Gateway(service, usual, log), service
        self.url = ""
        config = uvicorn.Config(
            Front(access, self.gateway, log),
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than the clients keep a connection, so that none finds it closed
            timeout_graceful_shutdown=_GOODBYE_S,
        )
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan = LifespanOff(config)

    async def start(self) -> None:
        """Return once the server listens, or raise a UserError that says why it cannot."""
        listener = await off_loop(_bind, self.access.host, self.access.port)
        host, port = listener.getsockname()[:2]
        host = _ANY_ADDRESS.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        # Not `serve`, which would take over the process's signals and wake ten times a second.
        await self._uvicorn.startup([listener])
        self._service.host.options.parks_caches = True

    async def stop(self) -> None:
        self._service.host.options.parks_caches = False
        self.gateway.close()
        state = self._uvicorn.server_state
        await self._uvicorn.shutdown()
        for connection in list(state.connections):  # of clients that neither read nor leave
            connection.transport.abort()
        if state.tasks:
            await asyncio.wait(state.tasks)


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            if sys.platform == "win32":  # where another program could otherwise take the port over
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
            else:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise UserError(f"Port {port} is in use by another program, or reserved. Choose another port.") from error
        raise UserError(f"The server cannot listen on '{host}' ({error}). Give an address of this computer.") from error
    return listener
