"""Fixtures and helpers that drive the real window, on the event loop that the app uses."""

import asyncio
import functools
import gc
import os
import sys
import threading
import traceback
from pathlib import Path

import pytest
import qasync
from PySide6.QtCore import QEvent, QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLabel, QPushButton

from engine.chats.database import Database
from tests.support import ROOT, until
from ui.desktop.chat import titler
from ui.desktop.chat.failure_card import FailureCard
from ui.desktop.window import USUAL_SIZE, Window


@functools.cache
def application():
    if sys.platform != "win32":
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    app = QApplication([])
    app.setQuitOnLastWindowClosed(False)
    return app


class _Loop(qasync.QSelectorEventLoop):
    """qasync handles one more round of events after it has stopped, as between a fixture and its test. A task that a
    timer starts in that round must still find its loop."""

    def run_forever(self):
        super().run_forever()
        asyncio._set_running_loop(self)

    def run_until_complete(self, future):
        try:
            return super().run_until_complete(future)
        finally:
            asyncio._set_running_loop(None)


def qt_loop():
    gc.collect()  # earlier tests' Qt objects must die on this thread, not on whichever one collects next
    return _Loop(application())


@pytest.fixture
async def open_window(monkeypatch, caplog):
    """The test fails if a window meets an unexpected exception, or makes the event loop wait for the disk."""
    windows, waits = [], []

    def watch(owner, name):
        def watched(*arguments, **keywords):
            frames = traceback.extract_stack() if threading.current_thread() is threading.main_thread() else []
            callers = [frame for frame in frames if Path(frame.filename).is_relative_to(ROOT / "ui")]
            waits.extend(f"{name} from {frame.filename}:{frame.lineno}" for frame in callers[-1:])
            return original(*arguments, **keywords)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    watch(Database, "transaction")
    watch(os, "fsync")
    monkeypatch.setattr(titler, "IDLE_MS", 10**9)  # or else the model would start work at a moment of its own

    async def open_(wait=True, size=USUAL_SIZE):
        windows.append(window := Window())
        if size:
            window.resize(size)  # whatever the screen's size is
        window.show()
        window.activateWindow()
        if wait:
            await settled(window)
        return window

    yield open_
    for window in reversed(windows):
        window.close()
        await window.controller.close()
        window.deleteLater()
    application().sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert not waits
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


async def settled(window):
    """Wait until the window has done, and shows, all that it was asked to do with the history."""
    await window.chat.state.settled()
    await window.chat.history.listed()


def press_enter(window, text):
    window.chat.composer.editor.setPlainText(text)
    QTest.keyClick(window.chat.composer.editor, Qt.Key.Key_Return)


async def send(window, text):
    """Type a message and press Enter. Return the view of its turn, once the message is saved."""
    await settled(window)
    press_enter(window, text)
    await window.chat.state.settled()
    return window.chat.streaming


async def reply_to(window, text):
    view = await send(window, text)
    await until(lambda: not window.chat.state.is_busy, 120)
    return view


async def click(widget, text):
    """Wait for a button with this text to show, and click it."""
    buttons = await until(lambda: [b for b in widget.findChildren(QPushButton) if b.text() == text and b.isVisible()])
    buttons[0].click()


def choose(dropdown, text):
    dropdown.setCurrentIndex(index := dropdown.findText(text, Qt.MatchFlag.MatchStartsWith))
    assert index >= 0
    dropdown.activated.emit(index)


def choose_in_menu(button, *path):
    button.click()
    menu = opened = QApplication.activePopupWidget()
    for text in path:
        action = next(action for action in menu.actions() if action.text() == text and action.isEnabled())
        menu = action.menu()
    opened.close()
    action.trigger()


async def choose_in_tools(window, text):
    """That menu opens only once its lists have been read."""
    window.chat.composer.tools.click()
    menu = await until(QApplication.activePopupWidget)
    menu.close()
    next(action for action in menu.actions() if action.text() == text).trigger()
    await settled(window)


def drop(window, *paths):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(path) for path in paths])
    window.dropEvent(
        QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
    )


def turns(window):
    return list(window.chat.transcript.views.values())


def cards(window):
    found = window.findChildren(FailureCard)
    for card in found:  # a layout shows a new widget only in the event loop's next pass
        QApplication.sendPostedEvents(card, QEvent.Type.MetaCall)
    return [card for card in found if card.isVisibleTo(window.chat)]


def text_of(widget):
    return "\n".join(label.text() for label in widget.findChildren(QLabel) if not label.isHidden())
