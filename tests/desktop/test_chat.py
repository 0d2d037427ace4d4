import asyncio

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtTest import QTest

from engine.models.names import STARTER
from tests.support import is_gone, until
from tests.support.models import write_scripted_checkpoint
from tests.support.window import cards, choose, reply_to, send, settled, text_of, turns
from ui.desktop import theme

REPLY = "**Hi** 🎉 你好 <b>x</b>\n\n```python\nprint(1 < 2)\n```\nBye now"


@pytest.fixture
async def window(open_scripted, monkeypatch):
    monkeypatch.setattr("engine.models.defaults.context_within", lambda *_: 100_000)
    return await open_scripted(REPLY)


async def start_endless_reply(window):
    choose(window.toolbar.models, "tiny")
    view = await send(window, "Go on")
    await until(lambda: view.reply.pages)
    return view


async def test_a_newcomer_gets_the_starter_with_one_click_and_chats(open_window, hub, tmp_path):
    write_scripted_checkpoint(tmp_path / "starter", "Hello there")
    hub.publish(STARTER, tmp_path / "starter")
    window, labels = await open_window(), []
    window.controller.device = "cpu"
    window.controller.transfer_changed.connect(lambda _: labels.append(window.chat.welcome.activity.label.text()))

    window.chat.welcome.starter.button.click()
    await until(lambda: window.side.loaded)

    assert {"Downloading SmolLM2-360M-Instruct", "Converting for the CPU"} <= set(labels)
    assert (await reply_to(window, "Hi")).reply.text == "Hello there"


async def test_offline_the_starter_button_explains_and_stays(open_window):
    window = await open_window()

    window.chat.welcome.starter.button.click()
    await until(window.notice.isVisible)

    assert "offline" in window.notice.label.text() and window.chat.welcome.starter.isVisible()


async def test_a_reply_is_rendered_and_the_panel_shows_what_did_the_work(window):
    view = await reply_to(window, "Hello")

    page = view.reply.pages[0]
    assert page.toPlainText().split() == ["Hi", "🎉", "你好", "<b>x</b>", "print(1", "<", "2)", "Bye", "now"]
    page.headers[0].copy.click()
    assert QGuiApplication.clipboard().text() == "print(1 < 2)"
    assert "tok/s" in view.footer.text() and "(CPU)" in view.footer.text()
    assert window.side.verdict.text() == "Confirmed: running on this device"
    assert window.side.speed.value.text().endswith("tokens/s") and window.side.memory.value.text().endswith("B")


async def test_enter_sends_shift_enter_breaks_a_line_and_escape_stops(window):
    choose(window.toolbar.models, "tiny")
    editor = window.chat.composer.editor
    QTest.keyClicks(editor, "one")
    QTest.keyClick(editor, Qt.Key.Key_Return, Qt.KeyboardModifier.ShiftModifier)
    QTest.keyClicks(editor, "two")
    QTest.keyClick(editor, Qt.Key.Key_Return)
    await settled(window)
    view = window.chat.streaming
    await until(lambda: view.reply.pages and window.isActiveWindow())

    QTest.keyClick(editor, Qt.Key.Key_Escape)
    await until(lambda: window.chat.streaming is None)

    assert window.chat.conversation.turns[0].prompt == "one\ntwo"
    assert view.footer.text().startswith("Stopped")


async def test_a_killed_worker_leaves_the_partial_reply_and_a_card(window):
    view = await start_endless_reply(window)

    psutil.Process(window.side.loaded.pid).kill()
    (card,) = await until(lambda: cards(window))

    assert "while writing the reply" in text_of(card) and card.outcome.exit.name in text_of(card)
    assert view.reply.text and view.footer.text().startswith("Interrupted")
    choose(window.toolbar.models, "scripted")
    window.chat.conversation.turns[0].reply = "short enough for the scripted model"
    assert (await reply_to(window, "Again")).reply.text == REPLY


async def test_switching_the_model_keeps_the_conversation_and_is_remembered(window, open_window):
    await reply_to(window, "Hello")
    first_worker = window.side.loaded.pid

    await start_endless_reply(window)
    window.chat.stop()
    await until(lambda: window.chat.streaming is None)

    first, second = (turn.outcome for turn in window.chat.conversation.turns)
    assert second.model == "tiny" and second.prompt_tokens > first.prompt_tokens + len(REPLY)
    assert len(turns(window)) == 2 and is_gone(first_worker)
    assert (await open_window()).toolbar.models.currentText() == "tiny"


async def test_a_message_that_cannot_fit_goes_back_into_the_composer(window):
    await reply_to(window, "x" * 600)

    assert "context holds 512" in window.notice.label.text()
    assert window.chat.composer.editor.toPlainText() == "x" * 600
    assert not turns(window) and not window.chat.conversation.turns


async def test_try_again_runs_a_failed_turn_in_its_place(window, home):
    graph = home / "models" / "scripted" / "cpu" / "model.onnx"
    good = graph.read_bytes()
    graph.write_bytes(b"\xff" * 10)
    await reply_to(window, "Hello")
    graph.write_bytes(good)

    next(button for button in cards(window)[0].buttons if button.text() == "Try again").click()
    await window.chat.state.reply_over()

    assert [view.reply.text for view in turns(window)] == [REPLY] and not cards(window)


async def test_the_transcript_follows_only_while_the_reader_is_at_the_bottom(window):
    view = await reply_to(window, "Hello")
    bar = window.chat.transcript.verticalScrollBar()

    async def grow():
        before = bar.maximum()
        view.reply.append("\n\nmore" * 60)
        await until(lambda: bar.maximum() > before)
        await asyncio.sleep(0.1)

    await grow()
    assert bar.value() == bar.maximum()
    bar.setValue(40)
    await grow()
    assert bar.value() == 40
    bar.setValue(bar.maximum())
    await grow()
    assert bar.value() == bar.maximum()


async def test_a_selection_outlasts_the_next_token(window):
    reply = (await reply_to(window, "Hello")).reply
    reply.pages[0].moveCursor(reply.pages[0].textCursor().MoveOperation.Start)
    assert reply.pages[0].find("你好")

    reply.append(" and more")
    reply.flush()

    assert reply.pages[0].textCursor().selectedText() == "你好"


async def test_eject_ends_the_worker_and_the_panel_says_so(window):
    await reply_to(window, "Hello")
    pid = window.side.loaded.pid

    window.side.eject.click()
    await until(lambda: is_gone(pid))

    assert window.side.device.text() == "No model is loaded"


async def test_the_theme_follows_the_system(window):
    for scheme, colours in (Qt.ColorScheme.Dark, theme.DARK), (Qt.ColorScheme.Light, theme.LIGHT):
        QGuiApplication.styleHints().colorSchemeChanged.emit(scheme)

        assert window.side.grab().toImage().pixelColor(5, 5).name() == colours.window


async def test_a_remembered_gpu_that_is_gone_is_not_replaced_silently(window, open_window):
    window.controller.remember(device="pci:10de:ffff:00000000:0")
    await window.controller.close()
    reopened = await open_window()

    await reply_to(reopened, "Hello")

    assert "not connected" in reopened.toolbar.devices.currentText()
    assert "not present" in reopened.notice.label.text() and reopened.side.loaded is None
