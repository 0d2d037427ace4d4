"""The app's end of the pipes to one tool server's bridge: see engine.chats.tools.bridge."""

import asyncio
import contextlib
import json
import subprocess
import threading
from typing import Any

import msgspec
import psutil

from engine.base.background import off_loop
from engine.base.children import serving_script, start_child
from engine.base.errors import UserError
from engine.chats.tools.servers import Server

START_TIMEOUT_S = 60.0  # npx and uvx download a server when it first starts
_ENDING_S = 5.0
_ANSWER_LIMIT_BYTES = 16 * 2**20
_START = serving_script("engine.chats.tools.bridge")


class ServerError(UserError):
    """A tool server did not start, or did not answer. It has been ended, and the next request starts it again."""


class ServerConnection:
    """Starts its server when it is first needed. A request that fails, runs late or is cancelled ends the server."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._bridge: subprocess.Popen[bytes] | None = None
        self._tools: list[dict[str, Any]] = []
        self._turn = asyncio.Lock()
        self._endings: list[threading.Thread] = []

    async def tools(self) -> list[dict[str, Any]]:
        """Return the name, the description and the schema of the parameters of each of the server's tools."""
        async with self._turn:
            await self._start()
            return self._tools

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a tool's `text`, and whether it `is_error`."""
        async with self._turn:
            await self._start()
            return await self._request({"name": name, "arguments": arguments}, self.server.timeout_s)

    async def close(self) -> None:
        self._end()
        while self._endings:
            await off_loop(self._endings.pop().join)

    async def _start(self) -> None:
        if self._bridge and self._bridge.poll() is None:
            return
        self._end()
        self._bridge = start_child(_START)
        self._tools = (await self._request(self.server, START_TIMEOUT_S))["tools"]

    async def _request(self, request: object, timeout_s: float) -> dict[str, Any]:
        assert self._bridge
        answer: dict[str, Any] = {"problem": "was stopped."}
        try:
            async with asyncio.timeout(timeout_s):
                answer = await off_loop(_exchange, self._bridge, request)
        except TimeoutError:
            answer = {"problem": f"gave no answer within {timeout_s:g} seconds, the limit, and was stopped."}
        finally:
            if "problem" in answer:
                self._end()
        if "problem" in answer:
            raise ServerError(f"The tool server {self.server.name} {answer['problem']}")
        return answer

    def _end(self) -> None:
        bridge, self._bridge = self._bridge, None
        if bridge:
            self._endings.append(threading.Thread(target=_end_bridge, args=(bridge,), daemon=True))
            self._endings[-1].start()


def _exchange(bridge: subprocess.Popen[bytes], request: object) -> dict[str, Any]:
    assert bridge.stdin and bridge.stdout
    with contextlib.suppress(OSError, ValueError):
        bridge.stdin.write(msgspec.json.encode(request) + b"\n")
        bridge.stdin.flush()
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return dict(json.loads(bridge.stdout.readline(_ANSWER_LIMIT_BYTES)))
    return {"problem": "gave an answer that cannot be read."}


def _end_bridge(bridge: subprocess.Popen[bytes]) -> None:
    """Close the pipe, upon which the bridge ends its server and then itself. If it does not, kill both."""
    assert bridge.stdin and bridge.stdout
    with contextlib.suppress(OSError):
        bridge.stdin.close()
    try:
        bridge.wait(_ENDING_S)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(bridge.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        bridge.kill()
        bridge.wait()
    bridge.stdout.close()
