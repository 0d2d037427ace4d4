import asyncio

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QAccessible, QKeySequence, QShortcut
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QAbstractButton, QApplication, QDialog, QTextBrowser, QWidget

from engine.chats.records import Draft
from engine.models.library import Library
from engine.prompt.attachments import Attachment
from tests.support import until
from tests.support.chats import REQUEST, answer, stored, talk
from tests.support.window import settled, turns


@pytest.fixture
async def window(open_window, home, tiny):
    Library(home / "models").add(tiny, None, None, "cpu", lambda _: None)
    with stored() as history:
        chat = talk(history, "a", "<think>hm</think>```\nx\n```", "b", "B")
        answer(chat, chat.regenerate(chat.turns[1], REQUEST), "B2")
    window = await open_window()
    await window.chat.state.open(chat.chat.id)
    window.chat.state.set_draft(Draft("c", (Attachment("a.txt", "x"),)))
    await until(window.isActiveWindow)
    return window


def press(keys):
    QTest.keySequence(QApplication.focusWidget(), QKeySequence(keys))


def nameless(root):
    controls = [w for w in root.findChildren(QWidget) if w.isVisible() and w.focusPolicy() & Qt.FocusPolicy.TabFocus]
    assert controls
    return [
        w for w in controls if not w.focusProxy() and not QAccessible.queryAccessibleInterface(w).text(QAccessible.Name)
    ]


async def test_tab_reaches_every_control_in_reading_order_and_each_has_a_name(window):
    turns(window)[1].switcher.compare.click()
    await asyncio.sleep(0.05)
    reached = []

    while (focus := QApplication.focusWidget()) not in reached:
        reached.append(focus)
        press("Tab")

    buttons = {b for b in window.findChildren(QAbstractButton) if b.isVisible() and b.isEnabled()}
    assert buttons - {*reached} <= {*window.buttons.values()}  # of which the arrow keys reach the others
    first, second = turns(window)
    order = [window.chat.history.search, first.reply.pages[0], first.copy, second.edit, second.more]
    assert [widget for widget in reached if widget in order] == order
    assert nameless(window) == []


async def test_the_shortcuts_work_and_every_one_is_listed(window):
    press("Alt+Left")
    await settled(window)
    assert turns(window)[1].reply.text == "B"
    window.chat.composer.editor.clear()
    press("Up")
    assert window.chat.composer.editor.text() == "b"
    press("Esc")
    assert window.chat.composer.editor.text() == "" and window.chat.composer.chips.costs
    press("Ctrl+Shift+F")
    press("Down")
    await until(window.chat.history.list.hasFocus)
    press("Delete")
    await until(window.chat.toast.undo.isVisible)

    press("F1")

    listing = window.findChild(QDialog).findChild(QTextBrowser).toPlainText()
    assert {s.key().toString() for s in window.findChildren(QShortcut) if s.key().toString() not in listing} == {
        "Ctrl+="
    }


async def test_the_text_size_changes_everywhere_and_is_remembered(window):
    def sizes():
        view = turns(window)[1]
        return [w.fontMetrics().height() for w in (window.chat.composer.editor, view.footer)] + [view.reply.height()]

    before = sizes()
    for _ in range(3):
        press("Ctrl+=")

    await until(lambda: all(now > then for now, then in zip(sizes(), before, strict=True)), 10)
    assert window.controller.service.settings.values.text_percent == 150
    press("Ctrl+0")
    await until(lambda: sizes() == before, 10)


async def test_a_small_window_shows_one_panel_at_a_time_and_fits(window):
    window.resize(1024, 640)
    await until(lambda: window.chat.transcript.width() < 750 and window.side.isHidden())
    assert window.chat.history.isVisible()
    await until(lambda: window.chat.transcript.width() > 600, 5)

    press("Ctrl+J")

    assert window.side.isVisible() and window.chat.history.isHidden()
    await asyncio.sleep(0.05)
    assert window.size().toTuple() == (1024, 640) and window.minimumSizeHint().height() <= 640
