"""Find the chats in what a user imports: our own JSON export, ChatGPT's export, or LM Studio's files."""

import io
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.progress import Progress, Reporter
from engine.base.units import format_bytes
from engine.chats.branches import mended
from engine.chats.exporting import EXPORT_VERSION
from engine.chats.foreign import chatgpt, lm_studio
from engine.chats.foreign.messages import LeftOut
from engine.chats.json_stream import JsonStream
from engine.chats.records import Chat, clean_title

EXPANDED_LIMIT_BYTES, MOST_EXPANSION = 4 * 2**30, 100  # of the chats in a zip; the second applies above 64 MB
_CHATS_PER_REPORT = 200
_FILE_OF_CHATS = re.compile(rf"conversations(-\d+)?\.json|[^.].*{re.escape(lm_studio.SUFFIX)}")
_WHAT_TO_GIVE = (
    "Give a JSON export of DML Chat's, ChatGPT's export as a zip or its conversations.json, or a file or folder from "
    "LM Studio's conversations."
)


class ChatReader:
    """Reads one import, and counts what it has to leave out."""

    def __init__(self, report: Reporter = lambda _: None) -> None:
        self.left_out: LeftOut = Counter()
        self._report = report

    def read(self, path: Path) -> Iterator[Chat]:
        """Yield the chats of a file or a folder. A file is known to be sound only once its last has been yielded."""
        if path.is_dir():
            yield from self._in_folder(path)
            return
        with path.open("rb") as stream:
            if stream.peek(2).startswith(b"PK"):
                yield from self._in_zip(stream, path)
                return
            for number, chat in enumerate(self._in_json(stream, path), 1):
                if number % _CHATS_PER_REPORT == 0 and stream.seekable():
                    self._report(
                        Progress("Checking the file", stream.tell(), os.fstat(stream.fileno()).st_size, "bytes")
                    )
                yield chat

    def _in_folder(self, folder: Path) -> Iterator[Chat]:
        files = sorted(
            path for path in folder.rglob("*.json") if _FILE_OF_CHATS.fullmatch(path.name) and path.is_file()
        )
        if not files:
            raise UserError(f"{folder} holds no chats. {_WHAT_TO_GIVE}")
        for done, file in enumerate(files):
            self._report(Progress("Checking the files", done, len(files)))
            with file.open("rb") as stream:
                yield from self._one_of_several(stream, file)

    def _in_zip(self, stream: io.BufferedReader, path: Path) -> Iterator[Chat]:
        try:
            with zipfile.ZipFile(stream) as archive:
                members = [each for each in archive.infolist() if _FILE_OF_CHATS.fullmatch(Path(each.filename).name)]
                _require_importable(members, path)
                for done, member in enumerate(members):
                    self._report(Progress("Checking the files", done, len(members)))
                    with archive.open(member) as inner:
                        yield from self._one_of_several(cast("io.BufferedReader", inner), f"{path}/{member.filename}")
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last if it needs a password
            raise UserError(f"{path} is incomplete, damaged or encrypted ({error}). Download it again.") from error

    def _one_of_several(self, stream: io.BufferedReader, name: object) -> Iterator[Chat]:
        """A file of LM Studio's is one chat, so a damaged one costs only that."""
        try:
            yield from self._in_json(stream, name)
        except UserError:
            if not str(name).endswith(lm_studio.SUFFIX):
                raise
            self.left_out["unreadable chats"] += 1

    def _in_json(self, stream: io.BufferedReader, name: object) -> Iterator[Chat]:
        try:
            document = JsonStream(stream)
            for chat in self._in_list(document, name) if document.peek() == "[" else self._in_object(document, name):
                self.left_out["empty chats"] += not chat.turns
                yield from [chat] if chat.turns else []
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{name} is not valid JSON ({error}). Only a whole JSON export can be imported. Export the chats again."
            ) from error

    def _in_list(self, document: JsonStream, name: object) -> Iterator[Chat]:
        for number, item in enumerate(document.items()):
            if not number and not chatgpt.is_conversation(item):
                raise UserError(f"{name} is not an export of DML Chat's or ChatGPT's chats. {_WHAT_TO_GIVE}")
            yield from self._foreign(chatgpt.read_conversation, item)
        document.require_end()

    def _in_object(self, document: JsonStream, name: object) -> Iterator[Chat]:
        fields: dict[str, Any] = {}
        for key in document.keys():  # noqa: SIM118 (it is no dict)
            if key == "chats" and document.peek() == "[":
                fields[key] = []
                for number, item in enumerate(document.items(), 1):
                    yield _checked(item, f"In {name}, chat number {number:,}")
            else:
                fields[key] = document.value()
                if key == "version" and isinstance(fields[key], int) and fields[key] > EXPORT_VERSION:
                    raise TooNewError(name, fields[key], EXPORT_VERSION)
        if lm_studio.is_conversation(fields):
            yield from self._foreign(lm_studio.read_conversation, fields)
        elif chatgpt.is_conversation(fields):
            yield from self._foreign(chatgpt.read_conversation, fields)
        elif fields.get("chats") != [] or not isinstance(fields.get("version"), int):
            lacking = "version" if fields.get("chats") == [] else "chats"
            raise UserError(
                f"{name} is not an export of DML Chat's chats: it lacks the field `{lacking}`. {_WHAT_TO_GIVE}"
            )

    def _foreign(self, read: Callable[[object, LeftOut], Chat], document: object) -> Iterator[Chat]:
        try:
            yield read(document, self.left_out)
        except msgspec.ValidationError:
            self.left_out["unreadable chats"] += 1


def _require_importable(members: list[zipfile.ZipInfo], path: Path) -> None:
    if not members:
        raise UserError(f"{path} holds no conversations.json. {_WHAT_TO_GIVE}")
    limit_bytes = min(EXPANDED_LIMIT_BYTES, max(64 * 2**20, MOST_EXPANSION * path.stat().st_size))
    if sum(member.file_size for member in members) > limit_bytes:
        raise UserError(
            f"The chats in {path} would expand to over {format_bytes(limit_bytes)}, the limit for a zip of its size. "
            "If you trust it, unpack it and import the folder."
        )


def _checked(document: Any, place: str) -> Chat:
    """Return a chat as the history will store it, or raise a UserError that says what is wrong at this `place`."""
    advice = "Correct it, or export it again."
    try:
        chat = msgspec.json.decode(msgspec.json.encode(document), type=Chat)  # which refuses half a surrogate pair
    except msgspec.ValidationError as error:
        raise UserError(f"{place} has an unexpected content: {error}. {advice}") from error
    later = {turn.id for turn in chat.turns}
    for turn in chat.turns:
        if turn.id not in later or turn.parent in later:
            raise UserError(f"{place} has the turn {turn.id} twice, or before its parent. {advice}")
        later.remove(turn.id)
        turn.state = "done" if turn.state == "done" else "interrupted"
    # A turn can lack its parent if one process removed a failed turn while another added to it.
    names = {"title": clean_title(chat.title) or "Untitled", "folder": clean_title(chat.folder)}
    return msgspec.structs.replace(chat, turns=mended(chat.turns), **names).portable()
