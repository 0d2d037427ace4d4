"""Keep the connections to the tool servers, offer their tools to a model, and run the calls that the user approves."""

import asyncio
import collections
import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

from engine.base.background import off_loop
from engine.base.errors import UserError, describe
from engine.case import ToolCall
from engine.chats.records import ToolUse
from engine.chats.tools.connection import ServerConnection
from engine.chats.tools.servers import Server, Servers

Approval = Literal["once", "always", "no"]
Approver = Callable[[ToolUse], Awaitable[Approval]]
RESULT_LIMIT_CHARACTERS = 100_000
DECLINED = "The user declined this call."


class Tool(NamedTuple):
    server: Server
    name: str
    description: str
    parameters: dict[str, Any]


class Offer(NamedTuple):
    """The tools that a model may call, under the names that it is given."""

    tools: dict[str, Tool]
    problems: dict[str, str]  # why a server has none, by its name

    def as_options(self) -> list[dict[str, Any]]:
        return [
            {
                "type": "function",
                "function": {"name": name, "description": each.description, "parameters": each.parameters},
            }
            for name, each in self.tools.items()
        ]

    def use_of(self, call: ToolCall) -> ToolUse:
        """Return the record of a model's call. One of a tool that does not exist has failed already."""
        use = ToolUse(id=call.id, server="", name=call.name, called_as=call.name, arguments=call.arguments)
        if tool := self.tools.get(call.name):
            use.server, use.name = tool.server.name, tool.name
        else:
            use.state, use.result = "failed", f"There is no such tool. These exist: {', '.join(self.tools)}"
        return use


class Toolbox:
    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self._connections: dict[str, ServerConnection] = {}

    async def offer(self, names: Sequence[str]) -> Offer:
        """Start these servers, unless they run, and list their tools. One that fails costs only its own."""
        tools, problems = list[Tool](), dict[str, str]()

        async def list_tools(name: str) -> list[Tool]:
            try:
                server = await off_loop(self.servers.find, name)
                found = [Tool(server, **tool) for tool in await (await self._connection(server)).tools()]
            except (UserError, OSError) as error:
                problems[name] = describe(error)
                return []
            if (listed := tuple(tool.name for tool in found)) != server.tools:
                with contextlib.suppress(UserError, OSError):  # the list is only for showing
                    await off_loop(self.servers.note, server, tools=listed)
            return found

        for found in await asyncio.gather(*map(list_tools, {name.casefold(): name for name in names}.values())):
            tools += found
        uses = collections.Counter(tool.name for tool in tools)
        named = ((tool.name if uses[tool.name] == 1 else f"{tool.server.name}_{tool.name}", tool) for tool in tools)
        return Offer({re.sub(r"[^\w.-]", "_", name): tool for name, tool in named}, problems)

    async def run(self, use: ToolUse, server: Server, approve: Approver | None, on_start: Callable[[], object]) -> None:
        """Run a call if it is approved, and record its result. With nobody to `approve`, every call is declined."""
        try:
            now = await off_loop(self.servers.find, server.name)
            if now.launch != server.launch:
                raise UserError(f"The tool server {server.name} was changed while the reply was being written.")
            answer = "no" if not approve else "once" if use.name in now.always_allowed else await approve(use)
            if answer == "no":
                use.state, use.result = "declined", DECLINED
                return
            if answer == "always":
                await off_loop(self.servers.note, server, allow=use.name)
            use.state = "running"
            on_start()
            result = await (await self._connection(now)).call(use.name, use.arguments)
        except (UserError, OSError) as error:
            use.state, use.result = "failed", describe(error)
        else:
            use.result = shortened(result["text"], RESULT_LIMIT_CHARACTERS) or "The tool returned nothing."
            use.state = "failed" if result["is_error"] else "done"

    async def end(self, name: str) -> None:
        """End a server if it runs."""
        if connection := self._connections.pop(name.casefold(), None):
            await connection.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.end, list(self._connections)))

    async def _connection(self, server: Server) -> ServerConnection:
        key = server.name.casefold()
        if key in self._connections and self._connections[key].server.launch != server.launch:
            await self.end(key)
        connection = self._connections.setdefault(key, ServerConnection(server))
        connection.server = server
        return connection


def shortened(result: str, most_characters: int) -> str:
    """Return the start of a result, and say so in it if there was more."""
    return result[:most_characters] + "\n[The rest of the result is left out.]" * (len(result) > most_characters)
