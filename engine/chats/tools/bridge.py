"""The child process that talks to one MCP server for the app, which sends it a JSON line for each request.

The first line is the Server, and is answered with its tools. Each further line is a call. Keeping the client out of
the app means that a server which floods it fills only this process, and that a server still ends if the app is killed.
It also needs no subprocesses of asyncio, which Qt's event loop lacks on Windows.
"""

import asyncio
import collections
import contextlib
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import httpx2
import psutil
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

import engine
from engine.base.children import private_pipes

_PASSED_ON_CHARACTERS = 200_000  # of a result, which is more than the app keeps
_FLOOD_BYTES = 256 * 2**20  # by which this process may grow
_GRACE_S, _WATCH_INTERVAL_S = 1.5, 0.1
_MOST_TOOLS = 1000
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)\}")


class _Bridge:
    def __init__(self, requests: BinaryIO, answers: BinaryIO) -> None:
        self._requests, self._answers = requests, answers
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._ending = threading.Lock()
        self._started: list[psutil.Process] = []
        self._last_output: collections.deque[bytes] = collections.deque(maxlen=2)

    async def run(self) -> NoReturn:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        threading.Thread(target=self._listen, args=(loop, task), daemon=True).start()
        threading.Thread(target=self._watch_memory, daemon=True).start()
        try:
            server = json.loads(await self._lines.get())
            info = types.Implementation(name="dmlchat", version=engine.__version__)
            async with Client(self._transport(server), client_info=info, validate_tool_results=False) as client:
                self._answer(tools=await _tools_of(client))
                while True:
                    call = json.loads(await self._lines.get())
                    self._answer(**await self._call(client, call["name"], call["arguments"]))
        except BaseException as error:
            self._end(self._explain(error))

    @contextlib.asynccontextmanager
    async def _transport(self, server: dict[str, Any]) -> AsyncIterator[Any]:
        url, headers = _expanded(server.get("url")), _expanded(server.get("headers", {}))
        async with contextlib.AsyncExitStack() as stack:
            transport: Any
            if url and server.get("is_sse"):
                transport = sse_client(url, headers, sse_read_timeout=24 * 60 * 60)
            elif url:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
            else:
                command, *arguments = _expanded(server["command"])
                settings = _expanded({name: server.get(name) for name in ("env", "cwd")})
                if not settings["cwd"] or not Path(settings["cwd"]).is_dir():
                    settings["cwd"] = Path.home()
                reading, writing = os.pipe()
                threading.Thread(target=self._keep_output, args=(reading,), daemon=True).start()
                errors = stack.enter_context(os.fdopen(writing, "w"))
                transport = stdio_client(StdioServerParameters(command=command, args=arguments, **settings), errors)
            streams = await stack.enter_async_context(transport)
            self._started = psutil.Process().children()
            yield streams

    async def _call(self, client: Client, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if getattr(error, "code", None) in (None, types.CONNECTION_CLOSED):
                raise
            return {"text": f"The server refused the call: {error}"[:_PASSED_ON_CHARACTERS], "is_error": True}
        structured = json.dumps(result.structured_content, ensure_ascii=False) if result.structured_content else ""
        text = "\n".join(map(_text_of, result.content)) or structured
        return {"text": text[:_PASSED_ON_CHARACTERS], "is_error": bool(result.is_error)}

    def _answer(self, **fields: object) -> None:
        self._answers.write(json.dumps(fields, ensure_ascii=False).encode(errors="replace") + b"\n")
        self._answers.flush()

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if getattr(error, "code", None) != types.CONNECTION_CLOSED:
            return f"failed: {str(error)[:300].rstrip('.') or type(error).__name__}."
        last_lines = " ".join(b"".join(self._last_output).decode(errors="replace").splitlines()[-3:])[-300:].strip()
        return "ended without an answer." + (f" Its last output was: {last_lines}" if last_lines else "")

    def _keep_output(self, pipe: int) -> None:
        while data := os.read(pipe, 65536):
            self._last_output.append(data)

    def _listen(self, loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any]") -> None:
        """Pass on the app's requests. When it closes the pipe, or dies, the server gets a moment to end by itself."""
        with contextlib.suppress(OSError):
            for line in self._requests:
                loop.call_soon_threadsafe(self._lines.put_nowait, line)
        self._started += psutil.Process().children(recursive=True)
        loop.call_soon_threadsafe(task.cancel)
        time.sleep(_GRACE_S)
        self._end("was stopped.")

    def _watch_memory(self) -> None:
        limit = (process := psutil.Process()).memory_info().rss + _FLOOD_BYTES
        while process.memory_info().rss < limit:
            time.sleep(_WATCH_INTERVAL_S)
        self._end(f"sent more than {_FLOOD_BYTES // 2**20} MB, the limit, and was stopped.")

    def _end(self, problem: str) -> NoReturn:
        """Kill all that the server has started, and exit. On Windows, the client's job object ends with us too."""
        with self._ending:
            for process in [*self._started, *psutil.Process().children(recursive=True)]:
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # the server leads a group, which its orphans stay in
                        os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(OSError):
                self._answer(problem=problem)
            os._exit(0)


async def _tools_of(client: Client) -> list[dict[str, Any]]:
    tools, cursor = list[types.Tool](), None
    for _ in range(_MOST_TOOLS):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor) or len(tools) > _MOST_TOOLS:
            break
    return [
        {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        for tool in tools[:_MOST_TOOLS]
    ]


def _text_of(part: Any) -> str:
    if isinstance(text := getattr(getattr(part, "resource", part), "text", None), str):
        return text
    return f"[Link: {part.uri}]" if part.type == "resource_link" else f"[Left out: {part.type}]"


def _expanded(value: Any) -> Any:
    """Put the values of environment variables in the place of ${env:NAME} and ${NAME}."""
    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_expanded, value))
    return value and _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), value)


def serve() -> None:
    logging.disable()
    asyncio.run(_Bridge(*private_pipes()).run())
