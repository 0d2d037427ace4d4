import asyncio
import contextlib
import sqlite3
import subprocess

import pytest

from engine.base.errors import TooNewError, UserError
from engine.chats import responder
from engine.chats.records import ChatSettings
from engine.chats.responder import Responder
from engine.chats.store import history_path
from tests.support import command, dmlchat, dmlchat_json, until
from tests.support.chats import REQUEST, stored, talk


def fill_the_disk(history):
    """SQLite then answers as it does on a full disk."""
    with history._database.transaction() as db:
        db.execute("PRAGMA max_page_count = 1")


async def test_a_reply_that_cannot_be_saved_is_stopped_and_reads_as_interrupted(service, history, tiny, monkeypatch):
    monkeypatch.setattr(responder, "SAVE_INTERVAL_S", 0.01)
    chat = talk(history, "a", "A")
    chat.configure(ChatSettings(context=100_000))  # so that only the full disk ends the reply
    writing = Responder(service.host, chat._conversation, chat.send("b", (), chat.request(str(tiny), "cpu", None)))
    running = asyncio.ensure_future(writing.run())
    await until(lambda: history.load(chat.chat.id).turns[-1].reply)

    fill_the_disk(history)
    outcome = await running

    assert outcome.finish_reason == "stopped" and writing.turn.reply == outcome.text
    assert "Free some disk space" in writing.problem and writing.turn.state == "interrupted"
    with pytest.raises(UserError, match="disk is full"):
        chat.send("c" * 50_000, (), REQUEST)
    assert len(chat.turns) == 2
    with stored() as reopened:
        reopened.recover()
        first, cut = reopened.load(chat.chat.id).turns
        assert (first.reply, first.state, cut.state) == ("A", "done", "interrupted")
        assert outcome.text.startswith(cut.reply) and 0 < len(cut.reply) < len(outcome.text)
        assert reopened.search(cut.reply[:20], 1)


async def test_a_commands_reply_is_seen_while_it_is_written_and_is_interrupted_only_by_its_death(history, tiny):
    arguments = command("chat", "--model", tiny, "--device", "cpu", "--context", 100_000)
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as app:
        try:
            app.stdin.write(b"Go on\n")
            app.stdin.flush()
            (entry,) = await until(history.entries)
            await until(lambda: history.load(entry.id).turns[0].reply)
            talk(history, "meanwhile", "in the window")
            history.recover()
            assert history.load(entry.id).turns[0].state == "writing"
        finally:
            app.kill()

    (turn,) = history.load(entry.id).turns
    assert (turn.prompt, turn.state) == ("Go on", "interrupted") and turn.reply and len(history.entries()) == 2


def test_a_file_that_is_no_database_is_set_aside_unchanged_and_reported(home):
    home.mkdir()
    history_path().write_bytes(garbage := b"not a database " * 500)

    done = dmlchat("chats", "list")

    (aside,) = home.glob("history.damaged-*")
    assert done.returncode == 0 and str(aside) in done.stderr and aside.read_bytes() == garbage


def test_a_store_from_a_newer_release_is_refused_and_left_alone(history):
    talk(history, "a", "A")
    history.close()
    with contextlib.closing(sqlite3.connect(history_path())) as db:
        db.execute("PRAGMA user_version = 99")
    before = history_path().read_bytes()

    with pytest.raises(TooNewError):
        talk(history, "b", "B")

    assert "Update DML Chat" in dmlchat_json("chats", "list", status=1)["error"]
    assert history_path().read_bytes() == before
