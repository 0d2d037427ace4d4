"""The `dmlchat chat` command, which holds a conversation in the terminal."""

from __future__ import annotations

import os
import signal
import stat
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from engine import base, chats
from engine.base import Reporter, UsageError, UserError
from ui.cli import ask
from ui.cli.aids import TurnPrinter, aid_options, aids_for, fields_of_turn, print_sources
from ui.cli.backends import check_backends
from ui.cli.chats import showing_progress
from ui.cli.output import device_option, fields_of, print_json, warn, write
from ui.cli.running import on_ctrl_c, with_service

if TYPE_CHECKING:
    from engine.case import Outcome
    from engine.service import Service

_BRANCHED = (
    "This chat was also continued in another terminal or in the window. Those messages are on another branch, which "
    "the model does not see here. The window and a JSON export have both branches; --resume takes the latest."
)


@click.command()
@ask.model_option
@device_option
@ask.reply_options
@click.option("--resume", metavar="ID", help="Continue a saved chat, with its settings: see 'dmlchat chats'.")
@click.option("--temporary", is_flag=True, help="Save nothing of this chat.")
@aid_options
@ask.force_option
@click.option("--json", "as_json", is_flag=True, help="Print the Outcome of each message as one line of JSON.")
def chat(
    model: str | None,
    device: str,
    adapter: str | None,
    resume: str | None,
    temporary: bool,
    allow_tools: bool,
    force: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Talk with a model, one message a line, until standard input ends. The chat is saved in the window's history.

    Ctrl+C stops a reply, and at the prompt it ends the chat.
    """

    from msgspec.structs import replace  # slow to import, and `dmlchat --help` does without it

    overrides = ask.take_overrides(given)
    if temporary and resume:
        raise UsageError("A temporary chat is always a new one. Leave out --resume or --temporary.")

    async def work(service: Service, report: Reporter) -> int:
        with showing_progress(service.open_history(warn)) as history:
            await base.off_loop(history.recover)
            aids = aids_for(service, given, allow_tools)
            opening = chats.Conversation.temporary(history) if temporary else chats.Conversation.open(history, resume)
            conversation = await opening
            await conversation.configure(
                chats.ChatSettings(**fields_of(conversation.chat.settings) | ask.chosen(given))
            )
            name = model if model is not None else service.default_model()
            name = name if name is not None else await ask.fetch_starter(service, device, report)
            service.library.find(name)  # a wrong name is refused before anything is typed
            service.devices.resolve(device)
            all_went_well = True
            for line in _lines():
                request = conversation.request(name, device, adapter, replace(service.settings.values, **overrides))
                turn = await conversation.send(line, (), request)
                responder = chats.Responder(service.host, conversation, turn, aids, force=force)
                all_went_well &= await _reply(service, responder, aids, as_json=as_json)
            if conversation.turns and not temporary:
                await _announce_branch(conversation)
                warn(f"Saved. To continue this chat: dmlchat chat --resume {conversation.chat.id}")
            return 0 if all_went_well else 1

    return with_service(work)


async def _reply(service: Service, responder: chats.Responder, aids: chats.Aids, *, as_json: bool) -> bool:
    """Print the reply to one message, and return whether it went well. A refusal does not end the chat."""
    conversation, turn = responder.conversation, responder.turn
    notices = await _announce_branch(conversation)
    try:
        with on_ctrl_c(responder.cancel):
            outcome = await responder.run(TurnPrinter(turn, aids, is_silent=as_json))
    except UserError as error:
        warn(f"Error: {error}")
        if as_json:
            print_json(ask.refusal(str(error), turn.request.model), one_line=True)
        return False
    if as_json:
        notices = [*outcome.notices, *notices, *filter(None, [responder.problem])]
        print_json(fields_of(outcome) | fields_of_turn(responder.answerer, turn) | {"notices": notices}, one_line=True)
    else:
        write("\n")
        print_sources(turn)
        ask.print_outcome(outcome, with_evidence=_is_news(outcome, conversation))
    if responder.problem:
        warn(f"Error: {responder.problem}")
        raise click.exceptions.Exit(1)  # and not a UserError, for which --json would print a second line
    await check_backends(service, outcome)
    return outcome.status == "ok" and not ask.is_interrupted(outcome)


def _is_news(outcome: Outcome, conversation: chats.Conversation) -> bool:
    """Return whether this is the chat's first reply, or its first on this backend."""
    before = [turn.outcome and turn.outcome.backend for turn in conversation.turns[-2:-1]]
    return before != [outcome.backend]


async def _announce_branch(conversation: chats.Conversation) -> list[str]:
    """Say so if another process has branched the chat, and return the notices that were printed."""
    if not await conversation.branched_elsewhere():
        return []
    warn(f"Note: {_BRANCHED}")
    return [_BRANCHED]


def _lines() -> Iterator[str]:
    """Yield the messages on standard input.

    This waits on the event loop's own thread, which has nothing to do between replies. On Windows, another thread that
    waits for input can hang an import.
    """
    stream, is_typed = sys.stdin.buffer, sys.stdin.isatty()
    if is_typed:
        warn(f"Type a message. {'Ctrl+Z and Enter' if sys.platform == 'win32' else 'Ctrl+D'} ends the chat.")
    is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)  # which is read whole, as it may be UTF-16
    while True:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            write("\n> " if is_typed else "", sys.stderr)
            data = stream.read(ask.PROMPT_LIMIT_BYTES + 1) if is_file else stream.readline(ask.PROMPT_LIMIT_BYTES + 1)
        except KeyboardInterrupt:
            data = b""
        finally:
            signal.signal(signal.SIGINT, previous)
        if not data:
            write("\n" if is_typed else "", sys.stderr)
            return
        yield from filter(None, map(str.rstrip, ask.decode_input(data).split("\n")))
