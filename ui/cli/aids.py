"""What `ask` and `chat` share for collections and tools: their options, the approval of calls, and what is printed."""

from __future__ import annotations

import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from engine import chats, inference
from ui.cli.output import option_group, warn, write

if TYPE_CHECKING:
    from engine.service import Service

aid_options = option_group(
    click.option(
        "--collection",
        "collections",
        metavar="NAME",
        multiple=True,
        help="Look the message up in this collection: see 'dmlchat collections'. Can be repeated.",
    ),
    click.option(
        "--tools",
        "tool_servers",
        metavar="SERVER",
        multiple=True,
        help="Let the model call this server's tools: see 'dmlchat tools'. Can be repeated.",
    ),
    click.option(
        "--allow-tools",
        is_flag=True,
        help="Run the calls without asking. With neither this nor a terminal to ask on, they are declined.",
    ),
)
_ANSWERS: dict[str, chats.Approval] = {"y": "once", "yes": "once", "a": "always", "always": "always"}
_SHOWN_CHARACTERS = 200


def aids_for(service: Service, given: dict[str, Any], allow_tools: bool) -> chats.Aids:
    """Return what a reply may use. A name among the `given` options that stands for nothing raises a UserError."""

    async def allow(_: chats.ToolUse) -> chats.Approval:
        return "once"

    for name in given.get("collections", ()):
        chats.Collections(service.home).find(name)
    for name in given.get("tool_servers", ()):
        service.toolbox.servers.find(name)
    can_ask = sys.stdin.isatty() and sys.stderr.isatty()
    return service.aids(allow if allow_tools else _ask_user if can_ask else None)


async def _ask_user(call: chats.ToolUse) -> chats.Approval:
    """Ask whether to run a call. This waits on the event loop's own thread, as `dmlchat chat` does for a message."""
    question = "Run it? [y]es, [a]lways for this tool, [N]o: "
    write(
        f"\nThe model wants to call {chats.call_title(call)} with {chats.call_arguments(call)}\n{question}", sys.stderr
    )
    stop = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _ANSWERS.get(sys.stdin.buffer.readline().decode(errors="replace").strip().lower(), "no")
    except KeyboardInterrupt:
        if callable(stop):
            stop(signal.SIGINT, None)
        return "no"
    finally:
        signal.signal(signal.SIGINT, stop)


class TurnPrinter:
    """Writes a reply's text to standard output as it streams, unless `is_silent`, and its calls to standard error."""

    def __init__(self, turn: chats.Turn, aids: chats.Aids, *, is_silent: bool) -> None:
        self._turn, self._can_approve, self._is_silent = turn, aids.approve is not None, is_silent
        self._told: set[chats.ToolUse] = set()
        self._is_in_a_line = False

    def __call__(self, change: chats.Change) -> None:
        if isinstance(change, inference.TextDelta) and not self._is_silent:
            write(change.text)
            self._is_in_a_line = True
        elif isinstance(change, chats.TurnChanged):
            write("\n" * self._is_in_a_line)
            self._is_in_a_line = False
            for call in self._turn.calls:
                if call.state not in ("waiting", "running") and call not in self._told:
                    self._told.add(call)
                    self._print_call(call)

    def _print_call(self, call: chats.ToolUse) -> None:
        result = chats.clean_title(call.result[:_SHOWN_CHARACTERS])
        if call.state == "declined" and not self._can_approve:
            result = "Declined, as there is no terminal to ask on. To run it, add --allow-tools."
        warn(f"[{chats.call_title(call)} {chats.call_arguments(call, None)}: {result}]")


def print_sources(turn: chats.Turn) -> None:
    if labels := dict.fromkeys(source.label for source in turn.sources):
        warn(f"[Sources: {'; '.join(labels)}]")


def fields_of_turn(answerer: chats.Answerer, turn: chats.Turn) -> dict[str, Any]:
    """Return what --json holds besides the last run's Outcome, or in the place of its fields."""
    calls = [
        {"name": call.name, "arguments": call.arguments, "result": call.result, "id": call.id}
        | {"server": call.server, "state": call.state}
        for call in turn.calls
    ]
    return {"sources": turn.sources} | ({"tool_calls": calls, "text": "\n".join(answerer.written)} if calls else {})
