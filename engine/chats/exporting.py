"""Export chats as Markdown, to read, or as JSON, which holds every branch and can be imported again.

Chats are loaded and written one at a time, so an export of any size needs little memory.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from engine.base.destinations import destination
from engine.base.progress import Progress, Reporter
from engine.chats.as_markdown import chat_as_markdown
from engine.chats.records import Chat, ChatName
from engine.chats.store import History, UnknownChatError

EXPORT_VERSION = 1
_CHATS_PER_REPORT = 200
ExportFormat = Literal["markdown", "json"]


def export_format_of(path: Path) -> ExportFormat:
    return "json" if path.suffix.lower() == ".json" else "markdown"


def export_file_name(title: str, kind: ExportFormat) -> str:
    stem = re.sub(r"[^\w ()-]+", "", title)[:50].strip()
    return f"Chat - {stem}".rstrip(" -") + (".json" if kind == "json" else ".md")


def load_all(history: History, report: Reporter = lambda _: None) -> Iterator[Chat]:
    """Return every chat, the oldest first, so that an import keeps the order in which search finds them."""
    chat_ids = [entry.id for entry in sorted(history.entries(), key=lambda entry: entry.updated)]

    def load_each() -> Iterator[Chat]:
        for done, chat_id in enumerate(chat_ids):
            if done and done % _CHATS_PER_REPORT == 0:
                report(Progress("Exporting chats", done, len(chat_ids)))
            with contextlib.suppress(UnknownChatError):  # it was deleted meanwhile
                yield history.load(chat_id)

    return load_each()


def export_text(chats: Iterable[Chat], kind: ExportFormat) -> Iterator[str]:
    """Yield an export piece by piece. Markdown has only the branch that is shown of each chat."""
    if kind == "markdown":
        for number, chat in enumerate(chats):
            yield ("\n---\n\n" if number else "") + chat_as_markdown(chat)
        return
    yield f'{{\n  "version": {EXPORT_VERSION},\n  "chats": ['
    for number, chat in enumerate(chats):
        lines = msgspec.json.format(msgspec.json.encode(chat.portable())).decode()
        yield f"{',' if number else ''}\n{lines}".replace("\n", "\n    ")
    yield "\n  ]\n}\n"


def write_export(chats: Iterable[Chat], path: Path, kind: ExportFormat) -> list[ChatName]:
    """Write an export to a file, and return which chats it holds."""
    names = []

    def noted(chat: Chat) -> Chat:
        names.append(ChatName(chat.id, chat.title))
        return chat

    with destination(path) as stream:
        for piece in export_text(map(noted, chats), kind):
            stream.write(piece.encode())
    return names
