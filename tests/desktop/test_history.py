import asyncio
import contextlib
import os
import sqlite3

import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QDialog, QLineEdit

from benchmarks.kills import kill_once
from engine.chats.records import Chat, ChatSettings, Turn
from engine.chats.store import history_path
from tests.support import until
from tests.support.chats import REQUEST, answer, many_chats, stored, talk, zero_page_of
from tests.support.window import choose_in_menu, reply_to, settled, turns


def listed(window):
    rows = window.chat.history.list
    return [rows.item(index).text() for index in range(rows.count())]


@pytest.mark.parametrize("after_s", [0.2, 1.3])
def test_a_killed_window_loses_less_than_a_second_of_its_reply(tiny, after_s, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")

    assert kill_once(tiny, "Go on", after_s) < 1


async def test_the_app_reopens_where_it_was_with_each_chats_draft(open_window, history, tmp_path):
    first, _ = talk(history, "First", "A").chat, talk(history, "Second", "B")
    (tmp_path / "notes.txt").write_text("notes")
    window = await open_window()
    window.chat.composer.editor.setPlainText("for a new chat")
    await window.chat.state.configure(ChatSettings(system="Be brief"))
    await window.chat.state.open(first.id)
    window.chat.composer.editor.setPlainText("unsent\xa0灯")
    window.chat.state.attach([tmp_path / "notes.txt"])
    await until(lambda: window.chat.composer.chips.costs)
    await window.controller.close()

    chat = (await open_window()).chat

    assert (chat.header.title.text(), chat.composer.editor.text()) == ("First", "unsent\xa0灯")
    assert [file.name for file in chat.composer.chips.costs] == ["notes.txt"]
    chat.new_chat()
    await chat.state.settled()
    assert (chat.composer.editor.text(), chat.conversation.chat.settings.system) == ("for a new chat", "Be brief")


async def test_a_chat_is_pinned_renamed_deleted_and_brought_back(open_window, history):
    old = talk(history, "Old", "kept text").chat
    talk(history, "New", "B")
    window = await open_window()
    await window.chat.state.open(old.id)
    assert listed(window) == ["Today", "New", "Old"]

    choose_in_menu(window.chat.header.more, "Pin")
    choose_in_menu(window.chat.header.more, "Rename…")
    field = window.findChild(QDialog).findChild(QLineEdit)
    QTest.keyClicks(field, "<b>Mine")
    QTest.keyClick(field, Qt.Key.Key_Return)
    await settled(window)
    assert listed(window) == ["Pinned", "<b>Mine", "Today", "New"]

    choose_in_menu(window.chat.header.more, "Delete")
    await until(window.chat.toast.undo.isVisible)
    await settled(window)
    assert listed(window) == ["Today", "New"] and not history.search("kept", 5) and not turns(window)
    window.chat.toast.undo.click()
    await settled(window)
    assert listed(window) == ["Pinned", "<b>Mine", "Today", "New"] and turns(window)[0].reply.text == "kept text"


async def test_each_of_several_deleted_chats_can_be_brought_back(open_window, history):
    chats = [talk(history, title, "A").chat for title in ("One", "Two", "Three")]
    window = await open_window()
    for chat in chats:
        window.chat.chat_actions.delete(chat.id)
    await settled(window)

    for _ in range(3):
        assert window.chat.toast.undo.isVisible()
        window.chat.toast.undo.click()
        await settled(window)

    assert listed(window) == ["Today", "Three", "Two", "One"] and window.chat.toast.undo.isHidden()


async def test_the_window_shows_the_progress_of_a_rescue(open_window):
    with stored() as history:
        history.merge(many_chats(20))
    zero_page_of("chats_in_order")
    window, said = await open_window(wait=False), []
    window.chat.chat_actions.said.connect(lambda text, _: said.append(text))

    await until(lambda: "20 chats were rescued" in window.notice.label.text() and "Chat 0" in listed(window))

    assert "Rescuing chats… 0%" in said and window.chat.toast.isHidden()


async def test_a_search_opens_at_the_hit_even_in_another_branch(open_window, history):
    chat = talk(history, *(text for n in range(30) for text in (f"q{n}", "line\n\n" * 40 + "🎉 灯台" * (n == 11))))
    answer(chat, chat.regenerate(chat.turns[5], REQUEST), "elsewhere")
    window = await open_window()

    window.chat.history.search.setFocus()
    window.chat.history.search.setText("灯台")
    await until(window.chat.history.search.hasFocus)
    QTest.keyClick(window.chat.history.search, Qt.Key.Key_Return)

    transcript = window.chat.transcript
    await until(lambda: 11 in transcript.views)
    page = transcript.views[11].reply.pages[-1]
    (hit,) = page.extraSelections()
    assert hit.cursor.selectedText() == "灯台"
    assert transcript.rect().contains(page.mapTo(transcript, page.cursorRect(hit.cursor).center()))


async def test_a_long_chat_builds_only_what_is_near_and_scrolls_without_jumps(open_window, history):
    chat = Chat(title="Long", turns=[])
    for n in range(1000):
        chat.turns.append(
            Turn(parent=chat.leaf, prompt=f"q{n}", reply="a\n\n" * (n % 9), state="done", request=REQUEST)
        )
        chat.leaf = chat.turns[-1].id
    history.merge([chat])
    window = await open_window()
    await window.chat.state.open(chat.id)
    transcript, bar = window.chat.transcript, window.chat.transcript.verticalScrollBar()
    await asyncio.sleep(0.05)
    assert max(transcript.views) == 999

    for _ in range(25):
        view = next(view for view in turns(window) if view.y() >= bar.value())
        before = view.y() - bar.value()
        bar.setValue(bar.value() - 200)
        await asyncio.sleep(0.01)
        assert view.y() - bar.value() == before + 200

    bar.setValue(0)
    assert min(transcript.views) == 0 and len(transcript.views) <= 16


async def test_the_list_grows_as_it_is_scrolled_and_shows_what_a_command_wrote(open_window, history):
    chats = [talk(history, f"Chat {n}", "A") for n in range(70)]
    window = await open_window()
    await window.chat.state.open(chats[0].chat.id)
    assert "Chat 0" not in listed(window)

    window.chat.history.list.scrollToBottom()
    await settled(window)
    assert listed(window)[-1] == "Chat 0"
    answer(chats[0], chats[0].send("More", (), REQUEST), "B")

    await until(lambda: len(turns(window)) == 2)
    await settled(window)
    assert listed(window)[1] == "Chat 0"


async def test_everything_is_exported_and_imported_in_the_window(open_window, history, tmp_path):
    chat = talk(history, "Kept", "A").chat
    window = await open_window()

    window.chat.chat_actions.export(None, "json", tmp_path / "all.json")
    await until(lambda: "Exported to" in window.chat.toast.label.text())
    history.delete(chat.id)
    window.chat.chat_actions.import_file(tmp_path / "all.json")

    await until(lambda: window.chat.toast.label.text() == "Imported 1 of 1 chat.")
    assert history.load(chat.id).turns[0].reply == "A"


async def test_the_window_says_when_its_history_is_damaged_or_too_new(open_window, home):
    home.mkdir()
    history_path().write_bytes(b"garbage" * 999)
    window = await open_window()
    await until(lambda: "was damaged" in window.notice.label.text())
    await window.controller.close()
    with contextlib.closing(sqlite3.connect(history_path())) as db:
        db.execute("PRAGMA user_version = 9")

    window = await open_window()

    assert "newer DML Chat" in window.notice.label.text() and window.chat.header.unsaved.isVisible()


async def test_with_a_read_only_history_the_window_still_chats_and_says_that_nothing_is_saved(
    open_scripted, monkeypatch
):
    with stored() as history:
        talk(history, "Saved", "A")
    before = history_path().read_bytes()
    monkeypatch.setattr(os, "access", lambda path, mode, **_: not (mode == os.W_OK and path == history_path()))
    window = await open_scripted("Gladly.")

    await reply_to(window, "Unsaved")

    assert turns(window)[0].reply.text == "Gladly." and window.chat.header.unsaved.isVisible()
    await window.controller.close()
    assert history_path().read_bytes() == before
