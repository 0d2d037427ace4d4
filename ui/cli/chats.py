"""The `dmlchat chats` commands, which list, search, export and import the saved chats."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from engine import chats
from engine.base import UsageError
from ui.cli.output import ProgressLine, json_option, list_by_default, print_json, print_table, warn, write


@click.group("chats", invoke_without_command=True)
@json_option
@click.pass_context
def chats_group(context: click.Context, as_json: bool) -> None:
    """List, search, export and import saved chats."""
    list_by_default(context, list_chats, as_json)


@chats_group.command("list")
@json_option
def list_chats(as_json: bool) -> None:
    """List the saved chats: first the pinned ones, then the others from newest to oldest."""
    with _history() as history:
        _print_entries(
            history.entries(), "There are no chats yet. Start one in the window, or with: dmlchat chat", as_json
        )


@chats_group.command(context_settings={"ignore_unknown_options": True})
@click.argument("text")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, help="List at most this many. Default: 100.")
@json_option
def search(text: str, limit: int, as_json: bool) -> None:
    """Find the chats that have every word of TEXT in their title, or in one message and its reply.

    Quotes and operators such as OR have no special meaning.
    """
    with _history() as history:
        found = history.search(text, limit + 1)
    _print_entries(found[:limit], "No chat matches the search.", as_json)
    if len(found) > limit:
        warn(f"Only the first {limit} matches are shown. Add a word, or raise --limit.")


@chats_group.command()
@click.argument("chat_id", metavar="[ID]", required=False)
@click.option("--all", "everything", is_flag=True, help="Export every chat.")
@click.option(
    "--format", "kind", type=click.Choice(["markdown", "json"]), help="Default: JSON for a .json file, else Markdown."
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@json_option
def export(
    chat_id: str | None, everything: bool, kind: chats.ExportFormat | None, out: Path | None, as_json: bool
) -> None:
    """Print a chat as Markdown or JSON. Only JSON holds every branch and can be imported again."""

    if (chat_id is not None) == everything:
        raise UsageError("Give either a chat's id or --all. The ids are in 'dmlchat chats list'.")
    with _history() as history:
        found = chats.load_all(history) if chat_id is None else [history.load(chat_id)]
    if out:
        chats.write_export(found, out, kind or chats.export_format_of(out))
        if as_json:
            print_json({"path": out, "chats": [{"id": each.id, "title": each.title} for each in found]})
        else:
            write(f"Wrote {out}\n")
    elif as_json or kind == "json":
        print_json(chats.as_export(found))
    else:
        write(chats.chats_as_markdown(found))


@chats_group.command("import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Add the chats in a JSON export to the history. Nothing that is already there is overwritten."""

    found = chats.read_export(file)
    with _history() as history, ProgressLine() as line:
        gained = chats.import_chats(history, found, line.show)
    if as_json:
        print_json({"imported": gained, "chats": [{"id": each.id, "title": each.title} for each in found]})
    else:
        write(f"{chats.import_summary(gained, len(found))}\n")


@contextlib.contextmanager
def _history() -> Iterator[chats.History]:
    """Open the history on its own, without starting the rest of the engine."""
    with contextlib.closing(chats.History(chats.history_path(), warn)) as history:
        history.recover()
        yield history


def _print_entries(entries: list[chats.ChatEntry], if_none: str, as_json: bool) -> None:

    if as_json:
        print_json({"chats": entries})
    elif entries:
        rows = [
            (e.id, chats.local_time(e.updated), e.title + (" (pinned)" if e.pinned else ""), e.excerpt) for e in entries
        ]
        columns = 4 if any(entry.excerpt for entry in entries) else 3
        print_table(("Id", "Updated", "Title", "Found")[:columns], (row[:columns] for row in rows))
    else:
        warn(if_none)
