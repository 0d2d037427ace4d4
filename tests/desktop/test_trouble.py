"""The window stays usable, and says what happened, when the history is held or its own code fails."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from engine.base.app_log import app_log_path
from engine.chats import database
from engine.chats.store import history_path
from tests.support import case, until
from tests.support.chats import files_holding, stored, talk
from tests.support.window import choose_in_menu, click, press_enter, reply_to, send, settled, text_of, turns
from ui.desktop.diagnostics.report_dialog import ReportDialog


@pytest.fixture
async def window(open_scripted):
    return await open_scripted("Good day")


@contextlib.contextmanager
def held_history():
    """Hold the history's write lock, as another process would."""
    with contextlib.closing(sqlite3.connect(history_path(), timeout=30, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


async def test_while_the_history_is_held_the_window_works_on_and_the_message_waits(window, history, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_S", 120)
    talk(history, "An older chat", "about tides")
    editor, panel = window.chat.composer.editor, window.chat.history

    with held_history():  # which this thread releases, so a window that waited for it here would never go on
        press_enter(window, "Hello")
        QTest.keyClicks(editor, "and more")
        panel.search.setText("tides")
        await until(lambda: [entry.title for entry in panel.entries if entry.turn] == ["An older chat"])
        await until(window.chat.status.saving.isVisible)
        assert window.chat.state.is_busy and not turns(window)
    await window.chat.state.reply_over()

    assert [(view.turn.prompt, view.reply.text) for view in turns(window)] == [("Hello", "Good day")]
    assert editor.text() == "and more" and window.notice.isHidden() and window.chat.status.saving.isHidden()


async def test_a_message_comes_back_if_the_history_stays_held_and_outlasts_the_window(window, open_window, monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_S", 0.2)

    with held_history():
        press_enter(window, "Hello")
        QTest.keyClicks(window.chat.composer.editor, "and more")
        await window.chat.state.reply_over()
        assert "Close the program that holds it" in window.notice.label.text()
    await window.controller.close()

    assert (await open_window()).chat.composer.editor.text() == "Hello\n\nand more"


async def test_a_message_that_is_sent_as_the_window_closes_is_saved(window):
    press_enter(window, "Last words")

    await window.controller.close()

    with stored() as history:
        (turn,) = history.load(history.entries()[0].id).turns
    assert (turn.prompt, turn.state) == ("Last words", "interrupted")


async def test_what_is_typed_before_the_history_has_opened_is_kept(window, open_window):
    await reply_to(window, "First")
    window.chat.composer.editor.setPlainText("saved draft")
    await window.controller.close()

    reopened = await open_window(wait=False)
    QTest.keyClicks(reopened.chat.composer.editor, "typed early")
    await settled(reopened)

    assert (reopened.chat.header.title.text(), reopened.chat.composer.editor.text()) == (
        "First",
        "saved draft\n\ntyped early",
    )


async def test_stop_in_the_window_leaves_another_callers_reply_running(window, tiny):
    other = window.controller.service.host.submit(case(tiny, max_tokens=None, context=100_000))
    await until(lambda: other.so_far().text)
    view = await send(window, "Hello")

    window.chat.composer.button.click()
    await window.chat.state.reply_over()

    assert (view.reply.text, view.turn.outcome.finish_reason) == ("", "stopped")
    assert window.controller.service.host.replies == [other]


async def test_the_lab_opens_once_it_is_imported_unless_the_user_has_moved_on(window):
    window.buttons["lab"].click()
    window.buttons["models"].click()
    await until(lambda: "lab" in vars(window))
    assert window.models.isVisible()

    window.buttons["lab"].click()

    await until(window.lab.isVisible)


async def test_an_erased_chat_is_in_no_file(window, home):
    await reply_to(window, "About the xylographer")
    window.chat.composer.editor.setPlainText("Another xylographer")
    assert home / "last-run.json" in files_holding(home, "xylographer")

    choose_in_menu(window.chat.header.more, "Delete")
    await click(window.chat.history, "Trash")
    trash = QApplication.activeModalWidget()
    await until(lambda: trash.entries)
    trash.empty.click()
    await click(QApplication.activeModalWidget(), "Erase")
    await settled(window)
    trash.accept()

    assert files_holding(home, "xylographer") == []
    await window.controller.close()
    assert files_holding(home, "xylographer") == []


@pytest.mark.parametrize("where", ["slot", "task", "callback", "thread"])
async def test_an_unexpected_exception_shows_a_card_and_reaches_the_log_without_the_chat(window, caplog, where):
    view = await reply_to(window, "A private question")

    def fail(*_):
        raise KeyError(view.turn.prompt)

    async def fail_later():
        fail()

    window.chat.state.listing_changed.connect(fail)
    {
        "slot": window.chat.state.listing_changed.emit,
        "task": lambda: window.controller.spawn(fail_later()),
        "callback": lambda: asyncio.get_running_loop().call_soon(fail),
        "thread": threading.Thread(target=fail).start,
    }[where]()
    window.chat.state.listing_changed.disconnect(fail)
    await until(window.bug_card.isVisible)

    log = app_log_path().read_text(encoding="utf-8")
    assert "ran into a bug" in text_of(window.bug_card) and "KeyError" in text_of(window.bug_card)
    assert "KeyError" in log and "in fail" in log and "private" not in log
    caplog.clear()  # the fixture would take it for a real bug
    if where == "slot":
        window.bug_card.report.click()
        dialog = await until(lambda: window.findChild(ReportDialog))
        await until(dialog.path.exists)
        assert (
            b"KeyError" in dialog.files["logs/app.log"] and files_holding(dialog.path.parent, "private question") == []
        )
