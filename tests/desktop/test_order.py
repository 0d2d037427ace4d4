"""Keeping chats in order, in the window."""

from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLineEdit, QPlainTextEdit

from engine.chats.records import ChatSettings
from tests.support import until
from tests.support.chats import files_holding, talk
from tests.support.window import choose_in_menu, click, reply_to, settled, turns
from ui.desktop.chat import titler


def listed(window):
    rows = window.chat.history.list
    return [rows.item(index).text() for index in range(rows.count())]


async def test_a_chat_goes_into_a_folder_that_folds_and_comes_back_from_the_trash(open_window, history):
    filed, _ = talk(history, "Filed", "A").chat, talk(history, "Loose", "B")
    window = await open_window()
    await window.chat.state.open(filed.id)

    choose_in_menu(window.chat.header.more, "Move to a folder", "New folder…")
    QTest.keyClicks(field := QApplication.activeModalWidget().findChild(QLineEdit), "R&D")
    QTest.keyClick(field, Qt.Key.Key_Return)
    await settled(window)
    assert listed(window) == ["Folders", "R&D", "Filed", "Today", "Loose"] and window.chat.history.trash.isHidden()
    window.chat.history.list.itemClicked.emit(window.chat.history.list.item(1))
    await settled(window)
    assert listed(window) == ["Folders", "R&D", "Today", "Loose"]

    choose_in_menu(window.chat.header.more, "Delete")
    await click(window.chat.history, "Trash")
    trash = QApplication.activeModalWidget()
    await until(lambda: trash.entries)
    assert listed(window) == ["Today", "Loose"]
    trash.restore.click()
    await until(lambda: "R&D" in listed(window) and not trash.entries)


async def test_a_reply_is_edited_a_message_deleted_and_the_chat_forked(open_window, history):
    chat = talk(history, "a", "<think>hm</think>A", "b", "B").chat
    window = await open_window()
    await window.chat.state.open(chat.id)

    choose_in_menu(turns(window)[0].more, "Edit the reply…")
    (dialog := QApplication.activeModalWidget()).findChild(QPlainTextEdit).appendPlainText("and more")
    await click(dialog, "Save")
    await settled(window)
    assert [(view.reply.text, view.footer.text()) for view in turns(window)] == [
        ("A\nand more", "Edited by you"),
        ("B", "model"),
    ]
    choose_in_menu(turns(window)[1].more, "Fork the chat from here")
    await settled(window)
    choose_in_menu(turns(window)[0].more, "Delete the message and its reply…")
    await click(QApplication.activeModalWidget(), "Delete")
    await settled(window)

    assert window.chat.header.title.text() == "a (fork)" and [view.turn.prompt for view in turns(window)] == ["b"]
    assert len(history.load(chat.id).turns) == 4 and listed(window) == ["Today", "a (fork)", "a"]


async def test_find_steps_through_the_matches_of_a_long_chat(open_window, history):
    texts = (
        text for n in range(30) for text in (f"q{n}", "line\n\n" * 30 + "Spring Tide, spring tides" * (n in (3, 20)))
    )
    chat = talk(history, *texts).chat
    window = await open_window()
    await window.chat.state.open(chat.id)
    bar, transcript = window.chat.find_bar, window.chat.transcript
    await until(window.isActiveWindow)
    QTest.keyClick(window, Qt.Key.Key_F, Qt.KeyboardModifier.ControlModifier)
    QTest.keyClicks(window.focusWidget(), "ring tide")
    await until(lambda: bar.count.text() == "1 of 4")

    for _ in range(3):
        QTest.keyClick(bar.field, Qt.Key.Key_Return)

    page = transcript.views[20].reply.pages[-1]
    other, current = page.extraSelections()
    assert bar.count.text() == "4 of 4" and other.format.background() != current.format.background()
    assert transcript.rect().contains(page.mapTo(transcript, page.cursorRect(current.cursor).center()))
    window.escape()
    assert bar.isHidden() and not page.extraSelections()


async def test_a_temporary_chat_and_its_draft_reach_no_file(open_scripted, home):
    window = await open_scripted("Quietly.")
    window.chat.history.temporary.click()
    await reply_to(window, "Ask the xylographer")
    window.chat.composer.editor.setPlainText("The xylographer again")
    assert window.chat.header.unsaved.isVisible() and turns(window)[0].reply.text == "Quietly."

    window.chat.new_chat()
    await settled(window)

    assert not turns(window) and not listed(window) and not window.chat.composer.editor.text()
    await window.controller.close()
    assert files_holding(home, "xylographer") == []


async def test_a_default_preset_with_a_schema_starts_new_chats_and_the_model_titles_them(open_scripted, monkeypatch):
    monkeypatch.setattr(titler, "IDLE_MS", 0)
    window = await open_scripted("{}", {'"': "Tide tables"})
    window.chat.header.show_settings()
    dialog = QApplication.activeModalWidget()
    dialog.schema.setPlainText('{"type": "object"')
    dialog.apply.click()
    await until(lambda: "not a JSON object" in dialog.problem.text())
    dialog.schema.setPlainText('{"type": "object"}')
    dialog.save_preset("Data")
    await until(dialog.is_default.isEnabled)
    dialog.is_default.click()
    await settled(window)
    dialog.reject()
    await window.chat.state.open_temporary()
    await window.chat.state.open(None)

    await reply_to(window, "How do I read these tables of tides?")

    assert window.chat.conversation.chat.settings == ChatSettings(json_schema={"type": "object"})
    await until(lambda: listed(window) == ["Today", "Tide tables"] and window.chat.header.title.text() == "Tide tables")
