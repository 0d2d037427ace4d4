"""Enter sends the whole message, or says why it cannot and keeps it."""

import threading

import pytest

from tests.support import until
from tests.support.chats import talk
from tests.support.window import choose, drop, press_enter, send, settled, turns
from ui.desktop.chat import open_chat


@pytest.fixture
async def window(open_scripted):
    return await open_scripted("Good day")


@pytest.fixture
def slow_disk(monkeypatch):
    """No file is read until this event is set."""
    gate, read = threading.Event(), open_chat.read_attachment
    monkeypatch.setattr(open_chat, "read_attachment", lambda *arguments: gate.wait(60) and read(*arguments))
    yield gate
    gate.set()


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text("4711")
    return tmp_path / "notes.txt"


def refusal(window):
    line = window.chat.status.refusal
    return line.label.text() if line.isVisible() else None


def draft(window):
    return window.chat.composer.editor.text(), [file.name for file in window.chat.state.draft.attachments]


@pytest.mark.parametrize("text", ["What is the code?", ""])
async def test_a_message_waits_for_its_file(window, slow_disk, notes, text):
    drop(window, notes)
    press_enter(window, text)
    await settled(window)
    assert not turns(window) and "once notes.txt has been read" in window.chat.status.reading.label.text()
    press_enter(window, "And more")
    assert "still being sent" in refusal(window)

    slow_disk.set()
    await window.chat.state.reply_over()

    (turn,) = window.chat.conversation.turns
    assert (turn.prompt, [file.text for file in turn.attachments]) == (text, ["4711"])
    assert draft(window) == ("And more", [])


async def test_a_message_is_kept_if_one_of_its_files_is_refused(window, slow_disk, notes, tmp_path):
    drop(window, tmp_path / "missing.txt", notes)
    press_enter(window, "Compare them")

    slow_disk.set()
    await window.chat.state.reply_over()

    assert not turns(window) and draft(window) == ("Compare them", ["notes.txt"])
    assert "missing.txt is not attached" in refusal(window) and "missing.txt" in window.notice.label.text()


async def test_escape_takes_a_waiting_message_back_and_its_file_follows(window, slow_disk, notes):
    drop(window, notes)
    press_enter(window, "Not yet")

    window.escape()
    await window.chat.state.reply_over()
    slow_disk.set()

    await until(lambda: draft(window) == ("Not yet", ["notes.txt"]))
    assert not turns(window)


@pytest.mark.parametrize("is_sent", [True, False])
async def test_a_file_and_its_message_stay_in_their_own_chat(window, history, slow_disk, notes, is_sent):
    state, (own, other) = window.chat.state, (talk(history, text, "Yes").chat.id for text in ("Own", "Other"))
    await state.open(own)
    drop(window, notes)
    if is_sent:
        press_enter(window, "Read this")
    await state.open(other)

    slow_disk.set()
    await until(lambda: not state.attaching.readings and not state.is_busy)

    assert draft(window) == ("", []) and [view.turn.prompt for view in turns(window)] == ["Other"]
    await state.open(own)
    last = state.conversation.turns[-1]
    if is_sent:
        assert (last.prompt, last.attachments[0].text, last.reply) == ("Read this", "4711", "Good day")
    assert draft(window) == ("", [] if is_sent else ["notes.txt"])


async def test_a_waiting_message_outlasts_the_window(window, open_window, slow_disk, notes):
    drop(window, notes)
    press_enter(window, "Keep me")
    window.controller.before_closing.insert(0, lambda: until(lambda: slow_disk.set() or True))

    await window.controller.close()

    assert (await open_window()).chat.composer.editor.text() == "Keep me"


async def test_enter_says_why_it_cannot_send_while_a_reply_is_written(window, monkeypatch):
    monkeypatch.setattr("engine.models.defaults.context_within", lambda *_: 100_000)
    press_enter(window, " ")
    assert refusal(window) == "Type a message first."
    choose(window.toolbar.models, "tiny")
    view = await send(window, "Go on")

    press_enter(window, "Next")
    assert refusal(window).startswith("A reply is still being written.") and draft(window) == ("Next", [])
    await window.chat.state.open(None)
    press_enter(window, "Elsewhere")
    assert "in another chat" in refusal(window) and draft(window) == ("Elsewhere", [])
    await window.chat.state.finish_turn()

    assert refusal(window) is None and view.turn.outcome.finish_reason == "stopped"


async def test_enter_says_that_a_model_is_needed(open_window):
    window = await open_window()

    press_enter(window, "Hello")
    assert "need a model" in refusal(window)
    window.chat.welcome.starter.button.click()
    window.chat.composer.button.click()

    assert "not ready yet" in refusal(window) and draft(window) == ("Hello", [])
