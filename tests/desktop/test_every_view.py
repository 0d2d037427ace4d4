"""Rules that hold in every view, tab and dialog of the window."""

import asyncio
import re

import pytest
from PySide6.QtCore import QEvent, QObject, QPoint, QPointF, QRect, QSize, Qt
from PySide6.QtGui import QAccessible, QWheelEvent
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QScrollArea,
    QSlider,
    QTabWidget,
    QWidget,
)

from engine.base.files import write_json
from engine.case import Outcome
from engine.chats.documents.collections import Collections
from engine.chats.records import Draft, Source, ToolRound, ToolUse
from engine.chats.tools.servers import Server, Servers
from engine.events import Progress
from engine.models.library import Library
from engine.prompt.attachments import Attachment
from tests.support import case, until
from tests.support.chats import REQUEST, answer, stored, talk
from ui.desktop import dialogs, fitting
from ui.desktop.aids.server_form import ServerForm
from ui.desktop.chat.message_editor import MessageEditor
from ui.desktop.diagnostics.report_dialog import ReportDialog
from ui.desktop.lab.parts import OutcomeDialog
from ui.desktop.server.settings_dialog import ServerSettings
from ui.desktop.theme import theme

LAPTOP = QSize(960, 460)  # 1920×1080 at 200%, less the taskbar and the title bar
SMALL_LAPTOP = QSize(902, 424)  # 1366×768 at 150%, likewise
Role, Text = QAccessible.Role, QAccessible.Text
NAMED_ROLES = {
    Role.Button, Role.ButtonMenu, Role.CheckBox, Role.RadioButton, Role.ComboBox, Role.SpinBox, Role.Slider,
    Role.EditableText, Role.List, Role.Table, Role.ProgressBar, Role.PageTab, Role.Dialog,
}  # fmt: skip


@pytest.fixture
async def window(open_window, home, tiny, tmp_path):
    Library(home / "models").add(tiny, None, None, "cpu", lambda _: None)
    with stored() as history:
        chat = talk(history, "a", "<think>hm</think>[A](https://example.org)\n```\nx\n```", "b", "B")
        turn = chat.regenerate(chat.turns[1], REQUEST)
        call = ToolUse(id="1", server="kit", name="add", called_as="add", arguments={"a": "long " * 99}, result="2")
        turn.rounds = (ToolRound("Wait.", (call,)),)
        turn.sources = tuple(Source(f"/{'long name ' * 9}{number}.pdf", 100, "Text") for number in range(5))
        answer(chat, turn, "B2")
    Servers(home).add(Server(name="kit", command=("long " * 99,), tools=("add",)))
    (tmp_path / "papers").mkdir()
    Collections(home).add(tmp_path / "papers")
    window = await open_window()
    await window.chat.state.open(chat.chat.id)
    window.chat.state.set_draft(Draft("line\n" * 30, (Attachment("a.txt", "x"),)))
    write_json(tmp_path / "case.json", case(tiny))
    window.lab.open(tmp_path / "case.json")
    await until(lambda: not window.lab.bench.is_busy)
    return window


async def laid_out():
    await asyncio.sleep(0.02)
    for _ in range(4):  # a change of size climbs one layout in each pass
        QApplication.sendPostedEvents()


async def every_view(window, monkeypatch):
    """Show each view, tab and dialog in turn, and yield its name and the window that holds it."""
    monkeypatch.setattr(ReportDialog, "_gather", lambda *_, **__: None)  # only its looks matter here
    await laid_out()
    yield "Chat", window
    for view in window.models, window.diagnostics, window.lab:
        window.show_view(view)
        tabs = view if isinstance(view, QTabWidget) else view.tabs
        for index in range(tabs.count()):
            tabs.setCurrentIndex(index)
            await laid_out()
            yield tabs.tabText(index), window
    window.show_view(window.server)
    await laid_out()
    yield "Server", window
    for show in (
        lambda: dialogs.show(ServerSettings(window.server_control, window)),
        window.show_preferences,
        window.chat.header.show_settings,
        window.shortcuts.show_list,
        window.chat.chat_actions.show_trash,
        window.chat.composer.tools.show_collections,
        window.chat.composer.tools.show_servers,
        lambda: dialogs.show(ServerForm(window.controller, Server(name=""), print, window)),
        MessageEditor(window.chat.state, window.chat.conversation.turns[0], window).ask_for_reply,
        lambda: window.chat.chat_actions.ask_to_rename(window.chat.conversation.chat),
        lambda: dialogs.show_text(window, "a.txt", "text\n" * 99),
        lambda: dialogs.show(ReportDialog(window.controller, None, window)),
        lambda: dialogs.show(OutcomeDialog(Outcome(status="error", error="It failed. " * 99), window)),
    ):
        show()
        dialog = await until(QApplication.activeModalWidget)
        await laid_out()
        yield dialog.windowTitle(), dialog
        dialog.reject()


def accessible_tree(node):
    yield node
    for child in filter(None, map(node.child, range(node.childCount()))):
        if not isinstance(child.object(), QWidget) or child.object().isVisible():
            yield from accessible_tree(child)


def visible(root, *kinds):
    return [widget for kind in kinds for widget in root.findChildren(kind) if widget.isVisibleTo(root)]


def place_of(widget, root):
    return QRect(widget.mapTo(root, QPoint()), widget.size())


async def test_a_screen_reader_gets_a_name_for_every_control_and_no_html(window, monkeypatch):
    window.chat.history.search.setText("b")
    window.controller.problem.emit("A problem")
    faults, controls = set(), 0

    async for name, root in every_view(window, monkeypatch):
        for node in accessible_tree(QAccessible.queryAccessibleInterface(root)):
            texts = [node.text(kind) for kind in (Text.Name, Text.Description, Text.Value, Text.Help)]
            faults |= {(name, text) for text in texts if re.search(r"</?(p|html|span|table|b|br)\b|&\w+;", text)}
            controls += node.role() in NAMED_ROLES
            is_dropdown = isinstance(node.object(), QComboBox)  # on Linux, its Name is its value
            if node.role() in NAMED_ROLES and not (node.object().accessibleName() if is_dropdown else texts[0]):
                faults.add((name, type(node.object()).__name__, type(node.parent().object()).__name__))

    assert not faults and controls > 200


async def test_the_wheel_changes_no_field(window, monkeypatch):
    def value(field):
        return field.currentIndex() if isinstance(field, QComboBox) else field.value()

    tried = set()
    async for _, root in every_view(window, monkeypatch):
        for field in visible(root, QComboBox, QAbstractSpinBox, QSlider):
            before, keys = value(field), (Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
            for turn in 120, -120:
                wheel = QWheelEvent(
                    QPointF(5, 5), QPointF(), QPoint(), QPoint(0, turn), *keys, Qt.ScrollPhase.NoScrollPhase, False
                )
                QApplication.sendEvent(field, wheel)
                assert value(field) == before, field.accessibleName()
            tried.add(field.accessibleName())

    assert {"Model", "Device", "Text size", "Runs of each", "Precision"} <= tried


@pytest.mark.parametrize(("size", "text_percent"), [(SMALL_LAPTOP, 100), (LAPTOP, 200)])
async def test_everything_fits_a_laptops_screen(window, monkeypatch, size, text_percent):
    monkeypatch.setattr(fitting, "room_for", lambda _: QRect(QPoint(), size))
    theme().set_text_size(text_percent)
    window.resize(size)
    await laid_out()
    assert window.rect().contains(place_of(window.chat.composer, window)) and window.chat.transcript.height() > 50
    faults = set()

    async for name, root in every_view(window, monkeypatch):
        assert root.size().boundedTo(size) == root.size(), name
        for button in visible(root, QAbstractButton):
            scrolls = any(area.isAncestorOf(button) for area in root.findChildren(QScrollArea))
            place = place_of(button, root)
            is_cut = button.text() and button.width() < button.minimumSizeHint().width() - 2
            if is_cut or place.right() > root.width() or (place.bottom() > root.height() and not scrolls):
                faults.add((name, button.text() or button.accessibleName()))

    assert not faults


async def test_banners_and_progress_move_nothing(window):
    chat, controller = window.chat, window.controller
    for view, parts in (chat, (chat.header, chat.transcript, chat.composer)), (window.lab, (window.lab.tabs,)):
        window.show_view(view)
        await laid_out()
        before = [place_of(part, window) for part in parts]

        controller.problem.emit("A long problem. " * 400)
        controller.suggested.emit("It is ready.", print)
        window.bug_card.show_bug("KeyError")
        chat.chat_actions.said.emit("Exported", False)
        chat.state.refused.emit("Not now")
        window.lab.bench.noticed.emit("A notice")
        for signal in controller.happened, controller.transfer_changed, window.lab.bench.progressed:
            signal.emit(Progress("Working", 1, 2))
        await laid_out()

        assert [place_of(part, window) for part in parts] == before
        assert window.notice.isVisible() and window.rect().contains(place_of(window.banners, window))
        window.escape()
        assert not window.banners.isVisible()


class LayoutCounter(QObject):
    count = 0

    def eventFilter(self, watched, event):
        self.count += event.type() == QEvent.Type.LayoutRequest
        return False


@pytest.mark.parametrize("size", [SMALL_LAPTOP, QSize(1280, 800)])
@pytest.mark.parametrize("problem", ["A problem", "A long problem. " * 400], ids=["short", "long"])
async def test_no_layout_keeps_itself_busy(window, monkeypatch, size, problem):
    window.resize(size)
    async for name, root in every_view(window, monkeypatch):
        window.controller.problem.emit(problem)
        window.chat.state.refused.emit("Not now")
        window.lab.bench.noticed.emit("A notice")
        await laid_out()
        counter = LayoutCounter()
        for widget in root, *visible(root, QWidget):
            widget.installEventFilter(counter)

        for _ in range(40):
            counter.count = 0
            QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)

        assert counter.count == 0, name


async def test_the_window_comes_back_where_it_was(open_window):
    async def reopen(window):
        window.close()
        await window.controller.close()
        return await open_window(size=None)

    window = await open_window(size=None)
    room = window.screen().availableGeometry()
    assert room.contains(window.frameGeometry())
    window.setGeometry(place := QRect(room.topLeft() + QPoint(40, 60), QSize(700, 450)))
    await laid_out()

    window = await reopen(window)
    assert window.geometry() == place

    window.move(30_000, 30_000)  # to a screen that is gone by the next start
    await laid_out()
    window = await reopen(window)
    assert room.contains(window.geometry())

    window.showMaximized()
    await until(window.isMaximized)
    window = await reopen(window)
    assert window.isMaximized()

    window.controller.remember(window_geometry="not a plâce")
    await window.controller.close()
    assert room.contains((await open_window(size=None)).geometry())
