"""The `dmlchat tools` commands, which add, list and remove the MCP servers whose tools a model may call."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine import chats
from engine.base import Reporter, UsageError, home
from ui.cli.output import json_option, list_by_default, print_json, print_table, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.group("tools", invoke_without_command=True)
@json_option
@click.pass_context
def tools_group(context: click.Context, as_json: bool) -> None:
    """Manage the MCP servers whose tools a model may call, with 'dmlchat ask --tools'."""
    list_by_default(context, list_tools, as_json)


@tools_group.command()
@click.argument("name")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--url", help="The address of a server that speaks HTTP, in the place of a command.")
@click.option("--env", metavar="NAME=VALUE", multiple=True, help="A variable for the command. Can be repeated.")
@click.option("--header", metavar="NAME=VALUE", multiple=True, help="An HTTP header. Can be repeated.")
@click.option("--timeout", type=float, metavar="SECONDS", help="How long one call may take. Default: 120.")
@json_option
def add(
    name: str,
    command: tuple[str, ...],
    url: str | None,
    env: tuple[str, ...],
    header: tuple[str, ...],
    timeout: float | None,
    as_json: bool,
) -> int:
    """Add a server, and start it once to list its tools. The command will always run in the current folder."""
    if not url and len(command) == 1 and command[0].startswith(("http://", "https://")):
        url, command = command[0], ()
    server = chats.Server(
        name=name,
        command=command,
        cwd=str(Path.cwd()) if command else None,
        url=url,
        env=chats.parse_pairs(env),
        headers=chats.parse_pairs(header),
        timeout_s=chats.USUAL_TIMEOUT_S if timeout is None else timeout,
    )
    if not chats.can_be_found(server):
        raise UsageError(f"The program {command[0]} was not found. Install it, or give its whole path.")
    chats.Servers(home()).add(server)
    if has_failed := bool(_list([name], as_json).problems):
        warn(f"{name} was saved all the same. To remove it: dmlchat tools remove {name}")
    return int(has_failed)


@tools_group.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Add the servers of another app's mcp.json. None is started, and none is replaced."""
    imported = chats.import_servers(chats.Servers(home()), file)
    if as_json:
        print_json({"imported": len(imported.added), "left_out": imported.left_out, **_as_last_seen()})
    else:
        write(f"{imported.summary()}\n")


@tools_group.command("list")
@json_option
def list_tools(as_json: bool) -> None:
    """Start each server, and list its tools."""
    if not (names := [server.name for server in chats.Servers(home()).all()]) and not as_json:
        warn("There are no tool servers yet. Add one with: dmlchat tools add NAME -- COMMAND")
    _list(names, as_json)


@tools_group.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a server, with the approvals of its tools."""
    removed = chats.Servers(home()).remove(name)
    if as_json:
        print_json({"name": removed.name, **_as_last_seen()})
    else:
        write(f"Removed the tool server {removed.name}.\n")


def _list(names: list[str], as_json: bool) -> chats.Offer:
    async def work(service: Service, _: Reporter) -> chats.Offer:
        return await service.toolbox.offer(names)

    offer = with_service(work)
    rows = [(tool.server.name, tool.name, tool.description) for tool in offer.tools.values()]
    if as_json:
        tools = [dict(zip(("server", "name", "description"), row, strict=True)) for row in rows]
        print_json(_as_last_seen() | {"tools": tools, "problems": offer.problems})
        return offer
    if rows:
        print_table(["Server", "Tool", "Description"], [(*row[:2], chats.clean_title(row[2])) for row in rows])
    for problem in offer.problems.values():
        warn(f"Note: {problem}")
    return offer


def _as_last_seen() -> dict[str, object]:
    """Return the servers, and the tools that each had when it last ran. Variables and headers may be secret."""
    servers = chats.Servers(home()).all()
    return {
        "servers": [{"name": each.name, "command": each.command, "url": each.url} for each in servers],
        "tools": [{"server": each.name, "name": name} for each in servers for name in each.tools],
    }
