"""Chats and files for the tests of the history."""

import asyncio
import contextlib
import inspect
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor

from engine.chats.conversation import Conversation
from engine.chats.records import Chat, Turn, TurnRequest
from engine.chats.store import History, history_path

REQUEST = TurnRequest(model="model")


def stored(on_problem=None):
    """The history as another process would open it."""
    return contextlib.closing(History(history_path(), on_problem or _unexpected))


def _unexpected(problem):
    raise AssertionError(problem)


def answer(conversation, turn, reply):
    turn.reply, turn.state = turn.reply + reply, "done"
    conversation.history.save_turn(conversation.chat.id, turn)
    return turn


class Blocking:
    """A Conversation whose changes are waited for, so that a test needs no event loop to make one."""

    def __init__(self, conversation):
        self._conversation = conversation

    def __getattr__(self, name):
        found = getattr(self._conversation, name)
        if not inspect.iscoroutinefunction(found):
            return found

        def call(*arguments, **keywords):
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, found(*arguments, **keywords)).result()

        return call


def talk(history, *texts):
    """A new chat of these prompts and replies, in turn."""
    conversation = Blocking(Conversation(history))
    for prompt, reply in zip(texts[::2], texts[1::2], strict=True):
        answer(conversation, conversation.send(prompt, (), REQUEST), reply)
    return conversation


def many_chats(count, turns=1, reply="An answer. " * 40):
    """Chats that are not stored yet, the oldest first. The turn `t` of the chat `c` has the prompt "question-c-t"."""
    chats = [Chat(title=f"Chat {number}", updated=2e9 + number) for number in range(count)]
    for number, chat in enumerate(chats):
        for index in range(turns):
            prompt = f"question-{number}-{index}"
            chat.turns.append(Turn(parent=chat.leaf, prompt=prompt, reply=reply, state="done", request=REQUEST))
            chat.leaf = chat.turns[-1].id
    return chats


def zero_page_of(name):
    """Damage the closed history: zero the first page of the table or the index `name`."""
    with contextlib.closing(sqlite3.connect(history_path())) as db:
        (number,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (name,)).fetchone()
    with history_path().open("r+b") as file:
        file.seek((number - 1) * 4096)
        file.write(bytes(4096))


def write_pdf(path, *pages, password=None):
    from pypdf import PdfWriter
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(300, 300), ContentStream(None, None)
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F=font))
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(path)
    return path


def files_holding(folder, text):
    """Return the files below a folder whose bytes hold `text`, also inside a zip file."""

    def contents(path):
        if not zipfile.is_zipfile(path):
            return [path.read_bytes()]
        with zipfile.ZipFile(path) as archive:
            return [archive.read(name) for name in archive.namelist()]

    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.endswith("-shm"))
    return [path for path in files if any(text.encode() in content for content in contents(path))]
