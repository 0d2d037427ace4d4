"""Fixtures and helpers that drive the real window, on the event loop that the app uses."""

import asyncio
import functools
import gc
import os
import sys

import pytest
import qasync
from PySide6.QtCore import QEvent, QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLabel

from tests.support import until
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
    windows, errors = [], []
    monkeypatch.setattr(sys, "excepthook", lambda *error: errors.append(error))  # where a slot's exception goes

    def open_():
        windows.append(window := Window())
        window.resize(USUAL_SIZE)  # whatever the screen's size is
        window.show()
        window.activateWindow()
        return window

    yield open_
    for window in windows:
        window.close()
        await window.controller.close()
        window.deleteLater()
    application().sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert not errors
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def send(window, text):
    window.chat.composer.editor.setPlainText(text)
    QTest.keyClick(window.chat.composer.editor, Qt.Key.Key_Return)
    return window.chat.streaming


async def reply_to(window, text):
    view = send(window, text)
    await until(lambda: window.chat.streaming is None, 120)
    return view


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
