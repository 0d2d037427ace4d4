"""The `dmlchat chats` commands, which list, search, sort, delete, export and import the saved chats."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import click

from engine import chats, diagnostics
from engine.base import UsageError, home
from ui.cli.output import ProgressLine, json_option, list_by_default, print_json, warn, write


@click.group("chats", invoke_without_command=True)
@json_option
@click.pass_context
def chats_group(context: click.Context, as_json: bool) -> None:
    """List, search, sort, delete, export and import saved chats."""
    list_by_default(context, list_chats, as_json)


@chats_group.command("list")
@click.option("--folder", metavar="NAME", help="List only the chats in this folder.")
@click.option("--trash", is_flag=True, help="List the chats in the trash instead.")
@json_option
def list_chats(folder: str | None, trash: bool, as_json: bool) -> None:
    """List the saved chats: first the pinned ones, then the others from newest to oldest."""
    with _history() as history:
        entries = history.trashed() if trash else history.entries(folder=folder)
    how_to_start = "There are no chats yet. Start one in the window, or with: dmlchat chat"
    _print_entries(entries, "There are no chats there." if trash or folder else how_to_start, as_json)


@chats_group.command()
@click.argument("chat_id", metavar="ID")
@click.argument("folder")
@json_option
def move(chat_id: str, folder: str, as_json: bool) -> None:
    """Put a chat into FOLDER, which is made if it is new. With "" as FOLDER, take it out of its folder."""
    with _history() as history:
        title, folder = history.load(chat_id).title, chats.clean_title(folder.encode(errors="replace").decode())
        history.change(chat_id, folder=folder)
    _print_change(chat_id, title, f"is now in {folder or 'no folder'}.", as_json, folder=folder)


@chats_group.command()
@click.argument("chat_id", metavar="ID")
@click.option("--forever", is_flag=True, help="Erase it from the disk at once. That cannot be undone.")
@json_option
def delete(chat_id: str, forever: bool, as_json: bool) -> None:
    """Move a chat to the trash, which keeps it for 30 days."""
    with _history() as history:
        title = history.load(chat_id, even_if_trashed=True).title
        for warning in history.delete(chat_id) if forever else []:
            warn(f"Note: {warning}")
        if not forever:
            history.set_trashed(chat_id, True)
    said = "was erased." if forever else f"is in the trash. To bring it back: dmlchat chats restore {chat_id}"
    _print_change(chat_id, title, said, as_json, in_trash=not forever)


@chats_group.command()
@click.argument("chat_id", metavar="ID")
@json_option
def restore(chat_id: str, as_json: bool) -> None:
    """Bring a chat back from the trash: see 'dmlchat chats list --trash'."""
    with _history() as history:
        title = history.set_trashed(chat_id, False).title
    _print_change(chat_id, title, "is back.", as_json, in_trash=False)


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
    with _history() as history, ProgressLine() as line:
        report = line.show if out else lambda _: None  # a terminal would mix the progress into the export
        found = chats.load_all(history, report) if chat_id is None else [history.load(chat_id)]
        if not out:
            kind = "json" if as_json else kind or "markdown"
            for piece in chats.export_text(found, kind):
                write(_ascii_json(piece) if kind == "json" else piece)
            return
        names = chats.write_export(found, out, kind or chats.export_format_of(out))
    if as_json:
        print_json({"path": out, "chats": names})
    else:
        write(f"Wrote {out}\n")


@chats_group.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Add chats to the history. Nothing that is already there is overwritten.

    FILE is a JSON export of DML Chat's, ChatGPT's export (the zip or its conversations.json), or one of LM Studio's
    conversation files or a folder of them.
    """
    with _history() as history, ProgressLine() as line:
        imported = chats.import_chats(history, file, line.show)
    if as_json:
        print_json({"imported": imported.gained, "chats": imported.chats, "left_out": dict(imported.left_out)})
    else:
        write(f"{imported.summary()}\n")


@contextlib.contextmanager
def showing_progress(history: chats.History) -> Iterator[chats.History]:
    """Show the progress of a history's rescues and backups, and close it after the block."""
    with ProgressLine() as line, contextlib.closing(history):
        history.on_progress = lambda progress: line.show(progress) if progress else line.clear()
        yield history


@contextlib.contextmanager
def _history() -> Iterator[chats.History]:
    """Open the history on its own, without starting the rest of the engine."""

    def erase_copies(chat: chats.Chat) -> None:
        diagnostics.erase_copies(home(), diagnostics.LastRun(home()), chat)

    with showing_progress(chats.History(chats.history_path(), warn, erase_copies)) as history:
        history.recover()
        for warning in history.delete_expired():
            warn(f"Note: {warning}")
        yield history


def _ascii_json(text: str) -> str:
    """Escape all that is not ASCII in a piece of JSON, as `print_json` does."""
    return re.sub(r"[^\x00-\x7e]+", lambda match: json.dumps(match[0])[1:-1], text)


def _print_change(chat_id: str, title: str, said: str, as_json: bool, **fields: object) -> None:
    if as_json:
        print_json({"id": chat_id, "title": title, **fields})
    else:
        write(f"“{title}” {said}\n")


def _print_entries(entries: list[chats.ChatEntry], if_none: str, as_json: bool) -> None:
    if as_json:
        print_json({"chats": entries})
    elif entries:
        write("".join(f"{line.rstrip()}\n" for line in _table(entries)))
    else:
        warn(if_none)


def _title_in_list(entry: chats.ChatEntry) -> str:
    return chats.clean_title(entry.title) + " (pinned)" * entry.pinned + (entry.folder and f" (in {entry.folder})")


def _table(entries: list[chats.ChatEntry]) -> Iterator[str]:
    """Return the lines of a table of chats. `print_table` measures every cell, which is too slow for a long list."""
    rows = [
        ("Id", "Updated", "Title"),
        *((e.id, chats.local_time(e.updated), _title_in_list(e)) for e in entries),
    ]
    id_width = max(len(row[0]) for row in rows)
    lines = [f"{chat_id:{id_width}}  {updated:16}  {title}" for chat_id, updated, title in rows]
    if not any(entry.excerpt for entry in entries):
        return iter(lines)
    from rich.cells import cell_len, set_cell_size  # slow to import, and only a search has a column after the title

    width, found = max(map(cell_len, lines)), ["Found", *(chats.clean_title(entry.excerpt) for entry in entries)]
    return (f"{set_cell_size(line, width)}  {excerpt}" for line, excerpt in zip(lines, found, strict=True))
