"""For the installed Python: import all of the app, then have the real window show a model's formula."""

import asyncio
import importlib
import pkgutil
import sys
from pathlib import Path

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QApplication, QTextEdit

import engine
import ui
from engine.base import find_licences
from ui.desktop import app

_ONLY_ELSEWHERE = "engine.programs.inside", "engine.worker.__main__", "engine.worker.boot"  # in other processes
_IMPORTED_LATE = "chardet httpx2 huggingface_hub llguidance mammoth pptx python_calamine rich.markdown tabulate"


async def chat(window):
    try:
        await window.controller.service.add(Path(sys.argv[1]), "cpu", lambda _: None)
        window.controller.select(model="formula", device="cpu")
        await window.chat.state.settled()
        window.chat.composer.editor.setPlainText("Hello")
        enter = QKeyEvent(QEvent.Type.KeyPress, Qt.Key.Key_Return, Qt.KeyboardModifier.NoModifier)
        QApplication.sendEvent(window.chat.composer.editor, enter)
        async with asyncio.timeout(90):
            while not any("So \ufffc." in page.toPlainText() for page in window.findChildren(QTextEdit)):
                await asyncio.sleep(0.1)
        assert not window.grab().isNull()
    finally:
        window.close()


def show_and_chat(show=app.show_window):
    chats.append(asyncio.ensure_future(chat(window := show())))
    return window


assert Path(engine.__file__).is_relative_to(sys.prefix)
for package in engine, ui:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if module.name not in _ONLY_ELSEWHERE:
            importlib.import_module(module.name)
for name in _IMPORTED_LATE.split():
    importlib.import_module(name)
assert {"python", "qt", "directml", "numpy"} <= {licence.software.lower().split()[0] for licence in find_licences()}
chats, app.show_window = [], show_and_chat
app.run_window()
chats[0].result()
