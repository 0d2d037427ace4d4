"""dmlchat chat and chats"""

import contextlib
import io
import os
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.base.errors import UsageError, UserError
from ui.cli import ask
from ui.cli.output import device_option, json_option, list_by_default, print_json, print_table, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.chats.conversation import Conversation
    from engine.chats.exchange import ExportFormat
    from engine.chats.records import ChatEntry, Request
    from engine.chats.responder import Recorder
    from engine.chats.store import History
    from engine.events import Reporter
    from engine.service import Service


@click.command()
@ask.model_option
@device_option
@ask.reply_options
@click.option("--resume", metavar="ID", help="Go on with a saved chat, and its settings: see 'dmlchat chats'.")
@ask.force_option
def chat(model: str | None, device: str, adapter: str | None, resume: str | None, force: bool, **given: Any) -> int:
    """Talk with a model, one message a line, until standard input ends. The chat is saved in the window's history.

    Ctrl+C stops a reply, and at the prompt it ends the chat.
    """
    from msgspec.structs import replace

    from engine.chats.conversation import Conversation

    async def work(service: "Service", report: "Reporter") -> int:
        name = model if model is not None else service.default_model()
        name = name if name is not None else await ask.fetch_starter(service, device, report)
        service.library.find(name)  # a wrong name is refused before anything is typed
        service.devices.resolve(device)
        all_went_well = True
        for line in _lines():
            request = conversation.request(name, device, adapter, service.settings.values.context)
            all_went_well &= await talk.reply_to(line, request, service)
        if conversation.turns:
            warn(f"Saved. To go on with it: dmlchat chat --resume {conversation.chat.id}")
        return 0 if all_went_well else 1

    with _history() as history:
        conversation = Conversation(history, history.load(resume) if resume else None)
        conversation.configure(replace(conversation.chat.settings, **ask.chosen(given)))
        talk = _Talk(conversation, force)
        return with_service(work, talk.on_text)


class _Talk:
    def __init__(self, conversation: "Conversation", force: bool) -> None:
        self._conversation, self._force = conversation, force
        self._recorder: Recorder | None = None

    def on_text(self, text: str) -> None:
        assert self._recorder
        self._recorder.grow(text)
        write(text)

    async def reply_to(self, line: str, request: "Request", service: "Service") -> bool:
        from engine.chats.responder import Recorder

        conversation, leaf = self._conversation, self._conversation.chat.leaf
        self._recorder = recorder = Recorder(conversation, conversation.send(line, (), request))
        try:
            outcome = await recorder.run(
                lambda case: ask.ask_until_interrupted(service, case, self._force), service.runner.stop
            )
        except UserError as error:
            conversation.take_back(recorder.turn, leaf)
            warn(f"Error: {error}")
            return False
        write("\n")
        ask.print_outcome(outcome, with_evidence=len(conversation.turns) == 1)
        if recorder.problem:
            raise UserError(recorder.problem)
        return outcome.status == "ok"


def _lines() -> Iterator[str]:
    """This blocks the event loop, which is idle: on Windows, a thread that waits for input can hang an import."""
    from engine.base.files import read_text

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
        text = read_text(io.BytesIO(data), ask.PROMPT_LIMIT_BYTES, "Standard input")
        yield from filter(None, map(str.rstrip, text.split("\n")))


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def chats(context: click.Context, as_json: bool) -> None:
    """List, search, export and import saved chats."""
    list_by_default(context, list_chats, as_json)


@chats.command("list")
@json_option
def list_chats(as_json: bool) -> None:
    """List the chats: the pinned ones, then the newest first."""
    with _history() as history:
        _print_entries(history.entries(), "There is none. Start one in the window, or with: dmlchat chat", as_json)


@chats.command(context_settings={"ignore_unknown_options": True})
@click.argument("text")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, help="List at most this many. Default: 100.")
@json_option
def search(text: str, limit: int, as_json: bool) -> None:
    """Find the chats that have every word of TEXT in their title, or in one message and its reply.

    Quotes and operators are just text.
    """
    with _history() as history:
        found = history.search(text, limit + 1)
    _print_entries(found[:limit], "No chat has that.", as_json)
    if len(found) > limit:
        warn(f"There are more than these {limit}. Add a word, or raise --limit.")


@chats.command()
@click.argument("chat_id", metavar="[ID]", required=False)
@click.option("--all", "everything", is_flag=True, help="Export every chat.")
@click.option(
    "--format", "kind", type=click.Choice(["markdown", "json"]), help="Default: JSON for a .json file, else Markdown."
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@json_option
def export(chat_id: str | None, everything: bool, kind: "ExportFormat | None", out: Path | None, as_json: bool) -> None:
    """Print a chat as Markdown, or as JSON, which holds every branch and can be imported."""
    from engine.chats import exchange

    if (chat_id is not None) == everything:
        raise UsageError("Give either a chat's id or --all. The ids are in 'dmlchat chats list'.")
    with _history() as history:
        found = exchange.load_all(history) if chat_id is None else [history.load(chat_id)]
    if out:
        exchange.write_export(found, out, kind or exchange.export_format_of(out))
        if as_json:
            print_json({"path": out, "chats": [{"id": each.id, "title": each.title} for each in found]})
        else:
            write(f"Wrote {out}\n")
    elif as_json or kind == "json":
        print_json(exchange.as_export(found))
    else:
        write(exchange.chats_as_markdown(found))


@chats.command("import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Add the chats of a JSON export. What the history has already stays as it is."""
    from engine.chats import exchange
    from ui.cli.output import ProgressLine

    found = exchange.read_export(file)
    with _history() as history, ProgressLine() as line:
        gained = exchange.import_chats(history, found, line.show)
    if as_json:
        print_json({"imported": gained, "chats": [{"id": each.id, "title": each.title} for each in found]})
    else:
        write(f"{exchange.import_summary(gained, len(found))}\n")


@contextlib.contextmanager
def _history() -> Iterator["History"]:
    from engine.chats.store import History, usual_path

    with contextlib.closing(History(usual_path(), warn)) as history:
        history.recover()
        yield history


def _print_entries(entries: list["ChatEntry"], if_none: str, as_json: bool) -> None:
    from engine.chats.turn_text import local_time

    if as_json:
        print_json({"chats": entries})
    elif entries:
        rows = [(e.id, local_time(e.updated), e.title + (" (pinned)" if e.pinned else ""), e.excerpt) for e in entries]
        columns = 4 if any(entry.excerpt for entry in entries) else 3
        print_table(("Id", "Updated", "Title", "Found")[:columns], (row[:columns] for row in rows))
    else:
        warn(if_none)
