"""Add the tool servers of an mcp.json, as Claude Desktop, Cursor, LM Studio and VS Code write it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import json5
import msgspec

from engine.base.errors import UserError
from engine.base.files import convert_json, read_text
from engine.chats.tools.servers import Server, Servers

_LIMIT_BYTES = 2**17
_ASKED_BY_AN_EDITOR = re.compile(r"\$\{(input:[^}]*|workspaceFolder)\}")


class _Entry(msgspec.Struct, rename="camel"):
    """An entry's list of tools that need no approval is not read: a file must not be able to grant that."""

    command: str | None = None
    args: list[str | int] = []
    env: dict[str, str | int | float | bool] | None = None
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = None
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False


class ImportedServers(NamedTuple):
    added: list[Server]
    left_out: dict[str, str]  # why, by name

    def summary(self) -> str:
        names = ", ".join(server.name for server in self.added)
        reasons = (f"{name} was left out. {why}" for name, why in self.left_out.items())
        return "\n".join([f"Added {names}." if names else "No server was added.", *reasons])


def import_servers(servers: Servers, path: Path) -> ImportedServers:
    """Add the servers that are new. None is started or replaced."""
    result = ImportedServers([], {})
    for name, entry in _entries_in(path).items():
        try:
            if servers.add(server := _server_of(name, convert_json(entry, _Entry, "Its entry"))):
                result.added.append(server)
        except UserError as error:
            result.left_out[name.encode(errors="replace").decode()] = str(error)
    return result


def _entries_in(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        text = read_text(stream, _LIMIT_BYTES, path)
    try:
        document = json5.loads(text)  # since editors allow comments in it
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it, and import it again.") from error
    found = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(found, dict):
        raise UserError(f'{path} has no "mcpServers" or "servers". Give the mcp.json of another app.')
    return found


def _server_of(name: str, entry: _Entry) -> Server:
    if entry.disabled:
        raise UserError("The file marks it as disabled.")
    if asked := _ASKED_BY_AN_EDITOR.search(repr(entry)):
        raise UserError(f"It needs {asked[0]}, which only its editor knows. Put the value in its place.")
    url = entry.url or entry.server_url
    return Server(
        name=name,
        command=(entry.command, *map(str, entry.args)) if entry.command else (),
        env={
            key: str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in (entry.env or {}).items()
        },
        cwd=entry.cwd,
        url=url,
        headers=entry.headers,
        is_sse=entry.type == "sse",
    )
