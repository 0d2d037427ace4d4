"""Fixtures and helpers that drive the real window, on the event loop that the app uses."""

import functools
import gc
import os
import sys

import pytest
import qasync
from PySide6.QtCore import QEvent, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLabel

from tests.support import until
from ui.desktop.chat.failure_card import FailureCard
from ui.desktop.chat.transcript import TurnView
from ui.desktop.window import Window


@functools.cache
def application():
    if sys.platform != "win32":
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    app = QApplication([])
    app.setQuitOnLastWindowClosed(False)
    return app


def qt_loop():
    gc.collect()  # earlier tests' Qt objects must die on this thread, not on whichever one collects next
    return qasync.QSelectorEventLoop(application())


@pytest.fixture
async def open_window(monkeypatch, caplog):
    windows, errors = [], []
    monkeypatch.setattr(sys, "excepthook", lambda *error: errors.append(error))  # where a slot's exception goes

    def open_():
        windows.append(window := Window())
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


def turns(window):
    return [view for view in window.findChildren(TurnView) if not view.isHidden()]


def cards(window):
    return [card for card in window.findChildren(FailureCard) if not card.isHidden()]


def text_of(widget):
    return "\n".join(label.text() for label in widget.findChildren(QLabel) if not label.isHidden())
