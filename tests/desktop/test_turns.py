import pytest
from msgspec.structs import replace
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QPushButton

from engine.chats.records import ChatSettings
from tests.support import is_gone, until
from tests.support.chats import stored, write_pdf
from tests.support.window import choose, choose_in_menu, drop, reply_to, send, settled, turns
from ui.desktop import controller
from ui.desktop.chat.settings_dialog import SettingsDialog
from ui.desktop.chat.versions import caption

REPLY = "One two three four five six"


@pytest.fixture
async def window(open_scripted):
    return await open_scripted(REPLY)


async def last_turn(window):
    await window.chat.state.reply_over()
    return turns(window)[-1]


async def test_an_edit_is_a_branch_and_the_draft_waits_for_it(window):
    first = await reply_to(window, "First")
    await reply_to(window, "Second")
    editor = window.chat.composer.editor
    editor.setPlainText("half typed")

    first.edit.click()
    assert editor.text() == "First"
    edited = await reply_to(window, "First, better")

    assert turns(window) == [edited] and edited.switcher.position.text() == "2/2" and editor.text() == "half typed"
    edited.switcher.previous.click()
    await settled(window)
    assert [view.turn.prompt for view in turns(window)] == ["First", "Second"]
    assert turns(window)[0].switcher.position.text() == "1/2"


async def test_another_model_replies_side_by_side_and_each_reply_opens_in_the_lab(window):
    await window.chat.state.configure(ChatSettings(system="S", max_tokens=20))
    first, runs = await reply_to(window, "Hello"), []
    window.controller.lab_requested.disconnect()
    window.controller.lab_requested.connect(runs.append)

    choose_in_menu(first.more, "Regenerate with another model", "tiny")
    second = await last_turn(window)

    assert second.other.reply.text == REPLY and "scripted" in second.other.footer.text()
    assert "tiny" in second.footer.text() and window.controller.model == "scripted"
    await until(lambda: second.other.geometry().right() < second.reply.geometry().left())
    choose_in_menu(second.more, "Open in the lab")
    assert (await window.controller.service.ask(runs[0].case)).text == second.reply.text == runs[0].outcome.text
    second.other.use.click()
    await settled(window)
    assert turns(window)[0].reply.text == REPLY


async def test_captions_tell_one_gpu_through_directml_from_the_same_through_webgpu(window):
    (await reply_to(window, "Hello")).regenerate.click()
    second = await last_turn(window)
    versions = window.chat.conversation.tree.versions(second.turn)
    for turn, device in zip(versions, ("gpu:0", "webgpu:0"), strict=True):
        turn.request = replace(turn.request, device=device)
        turn.outcome = replace(turn.outcome, device=replace(turn.outcome.device, id=device, name="Arc"))

    captions = [caption(window.chat.state, turn) for turn in versions]

    assert captions == ["1/2 · scripted · Arc (gpu:0)", "2/2 · scripted · Arc (webgpu:0)"]


async def test_settings_are_checked_kept_as_a_preset_and_a_cut_reply_is_continued(window):
    window.chat.header.settings.click()
    dialog = window.findChild(SettingsDialog)
    await settled(window)
    assert dialog.fields["temperature"].placeholderText() == "0"
    dialog.fields["top_p"].setText("1,5")
    dialog.apply.click()
    await settled(window)
    assert "Top-p is 1.5" in dialog.problem.text() and dialog.isVisible()
    dialog.fields["top_p"].clear()
    dialog.fields["max_tokens"].setText("3")
    dialog.stop.setPlainText("five\n\\n\\n")
    dialog.save_preset("Short")
    await settled(window)
    choose(dialog.presets, "The model's defaults")
    assert dialog.fields["max_tokens"].text() == ""
    choose(dialog.presets, "Short")
    dialog.apply.click()
    await settled(window)

    view = await reply_to(window, "Hello")

    assert view.reply.text == REPLY[:9] and view.footer.text().startswith("Cut at the reply limit")
    assert view.turn.request.options.stop == ("five", "\n\n")
    await window.chat.state.configure(ChatSettings(max_tokens=5))
    choose(window.toolbar.models, "tiny")
    view.extend.click()
    continued = await last_turn(window)
    assert (
        continued.reply.text == REPLY[:9] + continued.turn.outcome.text and continued.switcher.position.text() == "2/2"
    )
    assert continued.turn.outcome.prompt_tokens == view.turn.outcome.prompt_tokens + 9
    window.chat.new_chat()
    await window.chat.state.settled()
    assert window.chat.conversation.chat.settings == ChatSettings()


async def test_the_meter_counts_what_is_sent_and_the_transcript_marks_what_left(window):
    await window.chat.state.configure(ChatSettings(system="Stay", context=280))
    for prompt in "a" * 40, "b" * 40:
        await reply_to(window, prompt)
    meter = window.chat.composer.meter

    window.chat.composer.editor.setPlainText("c" * 20)
    await until(lambda: not meter._is_stale and not meter._is_measuring)

    counted, (gone, seen) = meter.usage.tokens, turns(window)
    assert "no longer sees this turn" in gone.context_mark.text() and "turns above" in seen.context_mark.text()
    outcome = (await reply_to(window, "c" * 20)).turn.outcome
    assert (outcome.prompt_tokens, outcome.left_out) == (counted, 2)


async def test_dropped_files_show_their_cost_and_come_back_with_a_message_that_cannot_fit(window, tmp_path):
    (tmp_path / "big.txt").write_text("x" * 600)
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\xff\xe0\0\x10JFIF\0\0\x01")
    composer, long = window.chat.composer, "Why? " * 120

    drop(window, tmp_path / "big.txt", tmp_path / "photo.jpg", write_pdf(tmp_path / "a.pdf", "Hello PDF"))
    await until(lambda: [label.text() for label in composer.chips.costs.values()] == ["622 tokens", "29 tokens"])

    assert "photo.jpg is damaged" in window.notice.label.text()
    await reply_to(window, long)
    assert "context holds 512" in window.notice.label.text() and composer.editor.text().strip() == long.strip()
    with stored() as history:
        assert history.entries() == []
    next(
        b for b in composer.findChildren(QPushButton) if b.accessibleName() == "Remove big.txt" and not b.isHidden()
    ).click()
    view = await reply_to(window, "Why?")
    assert window.chat.state.run_of(view.turn).case.messages[0].content == "File: a.pdf\n```\nHello PDF\n```\n\nWhy?"


async def test_a_reply_goes_on_while_another_chat_is_open_and_closing_keeps_it(window):
    await window.chat.state.configure(ChatSettings(context=100_000))
    choose(window.toolbar.models, "tiny")
    view, chat_id = await send(window, "Go on"), window.chat.conversation.chat.id
    await until(lambda: view.reply.pages)

    window.chat.new_chat()

    await window.chat.state.settled()
    length = len(view.reply.text)
    await until(lambda: len(view.reply.text) > length)

    assert not turns(window) and "another chat" in window.chat.composer.editor.placeholderText()
    await window.chat.state.open(chat_id)
    assert turns(window) == [view] and view.isVisible()
    await window.controller.close()
    with stored() as history:
        assert [(t.reply, t.state) for t in history.load(chat_id).turns] == [(view.reply.text, "interrupted")]


async def test_a_message_that_cannot_be_saved_stays_in_the_composer(window):
    with window.chat.state.history._database.transaction() as db:
        db.execute("PRAGMA max_page_count = 1")  # SQLite then answers as it does on a full disk

    await send(window, text := "word " * 9000)

    assert "Nothing was sent" in window.notice.label.text() and window.chat.composer.editor.text() == text


async def test_an_idle_model_is_unloaded_but_never_a_busy_one(window, monkeypatch):
    monkeypatch.setattr(controller, "_MINUTE_S", 0.05)
    window.controller.set_idle_minutes(1)
    await window.chat.state.configure(ChatSettings(context=100_000))
    choose(window.toolbar.models, "tiny")
    view = await send(window, "Go on")
    await until(lambda: view.turn.outcome and view.turn.outcome.output_tokens > 600)
    pid = window.side.loaded.pid

    QTest.keyClick(window.chat.composer.editor, Qt.Key.Key_Escape)

    await until(lambda: is_gone(pid) and window.side.loaded is None)
