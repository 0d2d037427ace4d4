"""Export chats as Markdown, to read, or as JSON, which holds every branch and can be imported again."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from markdown_it import MarkdownIt

from engine.base.destinations import destination
from engine.base.errors import UserError
from engine.base.files import to_json
from engine.base.formats import JsonFormat
from engine.base.markdown import fenced
from engine.chats import turn_text
from engine.chats.branches import Tree
from engine.chats.records import Chat, clean_title
from engine.chats.store import History
from engine.events import Progress, Reporter
from engine.prompt.thinking import split_thinking

EXPORT_VERSION = 1
IMPORT_LIMIT_BYTES = 512 * 2**20
_BATCH_CHATS = 20
ExportFormat = Literal["markdown", "json"]


class Export(msgspec.Struct, kw_only=True):
    version: int
    chats: list[Chat]


def export_format_of(path: Path) -> ExportFormat:
    return "json" if path.suffix.lower() == ".json" else "markdown"


def export_file_name(title: str, kind: ExportFormat) -> str:
    stem = re.sub(r"[^\w ()-]+", "", title)[:60].strip()
    return f"Chat - {stem}".rstrip(" -") + (".json" if kind == "json" else ".md")


def load_all(history: History) -> list[Chat]:
    """Return every chat, the oldest first, so that an import keeps the order in which search finds them."""
    return [history.load(entry.id) for entry in sorted(history.entries(), key=lambda entry: entry.updated)]


def as_export(chats: Iterable[Chat]) -> Export:
    stored = [msgspec.structs.replace(chat, turns=[turn.stored() for turn in chat.turns]) for chat in chats]
    return Export(version=EXPORT_VERSION, chats=stored)


def chats_as_markdown(chats: Iterable[Chat]) -> str:
    """Return the branch that is shown of each chat, as one Markdown document."""
    return "\n\n---\n\n".join("\n\n".join(_blocks(chat)) for chat in chats) + "\n"


def write_export(chats: Iterable[Chat], path: Path, kind: ExportFormat) -> None:
    with destination(path) as stream:
        stream.write(to_json(as_export(chats)) if kind == "json" else chats_as_markdown(chats).encode())


def read_export(path: Path) -> list[Chat]:
    """Return the chats of a JSON export. The whole file is checked before any of it is used."""
    export = JsonFormat(Export, EXPORT_VERSION, limit_bytes=IMPORT_LIMIT_BYTES).read(path)
    for chat in export.chats:
        chat.title = clean_title(chat.title) or "Untitled"
        if flaw := _flaw(chat):
            raise UserError(f"In {path}, the chat {chat.id} {flaw}. Correct it, or export it again.")
        for turn in chat.turns:
            turn.state = "done" if turn.state == "done" else "interrupted"
    return export.chats


def import_chats(history: History, chats: Sequence[Chat], report: Reporter) -> int:
    """Add chats, and return how many were new or had new turns. Nothing is overwritten, so this can be repeated."""
    gained = 0
    for done in range(0, len(chats), _BATCH_CHATS):
        report(Progress("Importing chats", done, len(chats)))
        started_s = time.monotonic()
        gained += history.merge(chats[done : done + _BATCH_CHATS])
        time.sleep((time.monotonic() - started_s) / 2)  # others poll for the lock, and need a gap to get it
    return gained


def import_summary(gained: int, total: int) -> str:
    known = f" The history had the other {total - gained:,} already." if gained < total else ""
    return f"Imported {gained:,} of {total:,} chat{'' if total == 1 else 's'}.{known}"


def _flaw(chat: Chat) -> str | None:
    """Return what makes an imported chat unusable, or None."""
    seen: set[str | None] = {None}
    for turn in chat.turns:
        if turn.id in seen or turn.parent not in seen:
            return f"has the turn {turn.id} twice, or before its parent"
        seen.add(turn.id)
    return None if chat.turns else "has no turns"


def _blocks(chat: Chat) -> Iterator[str]:
    yield f"# {_literal(chat.title)}"
    yield turn_text.local_time(chat.created)
    system = ""
    for turn in Tree(chat).shown:
        if turn.request.system != system and (system := turn.request.system):
            yield from ("## System prompt", _typed(system))
        yield "## You"
        for file in turn.attachments:
            yield from (f"Attached: {_literal(file.name)}", fenced(file.text))
        if turn.prompt:
            yield _typed(turn.prompt)
        yield "## Assistant"
        thinking, answer, _ = split_thinking(turn.reply)
        if thinking:
            yield from ("Thinking:", fenced(thinking))
        if answer.strip():
            yield _contained(answer.rstrip())
        yield f"*{_literal(' · '.join(turn_text.turn_summary(turn)))}*"


def _typed(text: str) -> str:
    """Return a user's text as Markdown. If Markdown would change how it looks, it goes in a code block."""
    return fenced(text) if re.search(r"[\n\\`*_~\[<|&]|^[\s#>+=-]|^\d+[.)]", text) else text


def _contained(reply: str) -> str:
    """Return a reply as safe Markdown: in a code block if it has HTML or images, and with an open block closed."""
    parser = MarkdownIt("commonmark").enable("table")
    blocks = parser.parse(f"{reply}\n\n# end")
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    if kinds & {"html_block", "html_inline", "image"}:
        return fenced(reply)
    return f"{reply}\n{blocks[-1].markup}" if blocks[-1].type == "fence" else reply


def _literal(text: str) -> str:
    return re.sub(r"[\\`*_~\[\]<>&#]", r"\\\g<0>", " ".join(text.split()))
