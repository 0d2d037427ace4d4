"""Folders, the trash, changing what a chat holds, the default preset, temporary chats and titles."""

import contextlib
import shutil
import sqlite3
import time

import pytest

from engine.chats import exporting, importing, titles
from engine.chats.conversation import Conversation
from engine.chats.records import ChatSettings
from engine.chats.responder import Responder
from engine.chats.store import History, UnknownChatError, history_path
from tests.support import ROOT, dmlchat_json
from tests.support.chats import REQUEST, answer, files_holding, stored, talk, zero_page_of
from tests.support.models import write_scripted_checkpoint


def shown(history, chat_id):
    turns = Conversation(history, history.load(chat_id)).turns
    return [text for turn in turns for text in (turn.prompt, turn.reply)]


def test_the_trash_hides_a_chat_and_keeps_it_for_thirty_days(history, home, monkeypatch):
    old, new = (talk(history, text, "A").chat for text in ("xylographer", "recent"))
    day_s, now_s = 24 * 60 * 60, time.time()
    for chat, age_days in (old, 30.01), (new, 29.99):
        with monkeypatch.context() as then:
            then.setattr(time, "time", lambda age_days=age_days: now_s - age_days * day_s)
            history.set_trashed(chat.id, True)

    assert history.entries() == history.search("recent", 5) == list(exporting.load_all(history)) == []
    with pytest.raises(UnknownChatError, match="chats restore"):
        history.load(new.id)
    assert history.delete_expired() == [] and files_holding(home, "xylographer") == []
    assert [entry.id for entry in history.trashed()] == [new.id]
    assert history.merge([new]) == 1 and history.trashed() == []  # as an import of it does


def test_folders_and_the_trash_outlast_a_migration_a_rescue_and_an_export(home, tmp_path):
    home.mkdir()
    shutil.copyfile(ROOT / "tests" / "formats" / "chats-1" / "history.sqlite", history_path())
    with stored() as history:
        (untouched,) = history.entries()
        filed, trashed = talk(history, "Filed", "A"), talk(history, "Trashed", "A").chat
        filed.change(folder="Work")
        history.rename_folder("Work", "Büro")
        history.set_trashed(trashed.id, True)
    shutil.rmtree(home / "backups")
    zero_page_of("chats_in_order")

    with stored(lambda _: None) as history:
        assert history.entries(folder="") == [untouched] and history.folders() == {"Büro": 1}
        assert [entry.title for entry in (*history.entries(folder="Büro"), *history.trashed())] == ["Filed", "Trashed"]
        exporting.write_export(exporting.load_all(history), tmp_path / "all.json", "json")
    importing.import_chats(elsewhere := History(None), tmp_path / "all.json")
    assert elsewhere.folders() == {"Büro": 1} and list(home.glob("*damaged*"))


def test_any_message_can_be_edited_or_deleted_and_a_chat_forked(history, tmp_path):
    chat = talk(history, "a", "A", "b", "quokka", "c", "C")
    chat_id, original = chat.chat.id, chat.turns[1]

    fork = chat.fork(original)
    chat.rewrite(original, "wombat")
    assert shown(history, chat_id) == ["a", "A", "b", "wombat", "c", "C"] and shown(history, fork.id)[-1] == "quokka"
    assert [each.content for each in chat.tree.case(chat.turns[2]).messages] == ["a", "A", "b", "wombat", "c"]

    chat.delete_reply(chat.turns[1])
    assert [each.content for each in chat.tree.case(chat.turns[2]).messages] == ["a", "A", "b\n\nc"]
    assert history.search("wombat", 5) == []
    chat.delete_turn(chat.turns[0])
    assert shown(history, chat_id) == ["b", "", "c", "C"]
    chat.show(chat.tree.get(original.id))
    answer(chat, chat.regenerate(chat.turns[1], REQUEST), "C2")
    chat.delete_turn(chat.turns[1])
    assert shown(history, chat_id) == ["b", "quokka", "c", "C"] and len(shown(history, fork.id)) == 4
    exporting.write_export(exporting.load_all(history), tmp_path / "all.json", "json")
    assert importing.import_chats(History(None), tmp_path / "all.json").gained == 2
    with contextlib.closing(sqlite3.connect(history_path())) as db:
        assert db.execute("SELECT count(*) FROM turn_words").fetchone() == (6,)


async def test_a_temporary_chat_starts_from_the_default_preset_and_is_in_no_file(service, history, home, tiny):
    history.set_note("preset", "Brief", ChatSettings(max_tokens=3))
    history.set_note("window", "default preset", "Brief")
    chat = await Conversation.temporary(history)

    turn = await chat.send("Ask the xylographer", (), chat.request(str(tiny), "cpu", None))
    outcome = await Responder(service.host, chat, turn).run()

    assert outcome.output_tokens == 3 and files_holding(home, "xylographer") == [] and history.entries() == []
    await chat.keep_in(history)
    assert shown(history, chat.chat.id) == ["Ask the xylographer", turn.reply]


@pytest.mark.parametrize(("written", "title"), [("Tide tables", "Tide tables"), ("Conversation Title", None)])
async def test_the_loaded_model_writes_a_title_unless_it_is_about_nothing(
    service, history, events, tmp_path, written, title
):
    write_scripted_checkpoint(tmp_path / "titler", "Slowly.", {'"': f'{written}" and more'})
    await service.add(tmp_path / "titler", "cpu", lambda _: None, precision="fp32")
    chat = Conversation(history)
    await chat.configure(ChatSettings(max_tokens=1))
    turn = await chat.send("How do I read tide tables?", (), chat.request("titler", "cpu", None))
    await Responder(service.host, chat, turn).run()
    events.clear()

    assert titles.lacks_title(chat) and await titles.written_title(service.host, chat) == title

    assert service.run_to_report().case.messages[-1].content == turn.prompt
    assert not [event for event in events if type(event).__name__ in ("ReplyGrew", "Progress")]
    await service.host.unload()
    assert await titles.written_title(service.host, chat) is None and service.host.worker_pid is None
    await chat.change(title="Mine")
    assert not titles.lacks_title(chat)


def test_the_commands_move_delete_and_restore(history, home):
    chat = talk(history, "xylographer", "A").chat

    dmlchat_json("chats", "move", chat.id, "Work")
    dmlchat_json("chats", "delete", chat.id)
    assert history.entries() == [] and dmlchat_json("chats", "list", "--trash")["chats"][0]["folder"] == "Work"
    dmlchat_json("chats", "restore", chat.id)
    assert history.folders() == {"Work": 1}
    dmlchat_json("chats", "delete", chat.id, "--forever")

    assert (
        files_holding(home, "xylographer") == []
        and "no chat" in dmlchat_json("chats", "restore", "x", status=1)["error"]
    )
