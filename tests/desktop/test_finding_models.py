"""Getting today's models in the window: search, a dropped GGUF file, a stronger model, and the switch for thinking."""

from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from engine.models.catalog import recommended
from engine.models.names import STARTER
from tests.support import until
from tests.support.gguf_files import put_into_ollama, write_gguf
from tests.support.models import ABLE_TEMPLATE, write_scripted_checkpoint
from tests.support.window import click, drop, reply_to, text_of


def enter(field, text):
    field.setText(text)
    QTest.keyClick(field, Qt.Key.Key_Return)


async def test_a_model_is_found_with_a_token_judged_and_downloaded(open_window, hub, checkpoint, tmp_path):
    write_gguf(tmp_path / "files" / "Tiny-Q8_0.gguf", checkpoint, ["Q8_0"], tokenizer__chat_template=ABLE_TEMPLATE)
    write_gguf(tmp_path / "files" / "Tiny-F16.gguf", checkpoint, architecture="<b>mamba2")
    for name in "maker/Tiny-GGUF", "other/Tiny-GGUF":
        hub.publish(name, tmp_path / "files")
    window = await open_window()
    window.show_view(window.models)
    window.models.tabs.setCurrentWidget(pane := window.models.search)
    await click(pane, "Access token…")
    await until(pane.token.isVisible)
    enter(pane.token, "hf_0123456789")
    await until(lambda: "saved" in pane.status.text())
    assert not hub.tokens

    enter(pane.query, "tiny")
    await click(pane, "Show files")
    await click(pane, "Download")
    await until(lambda: window.controller.model == "Tiny-Q8_0")

    assert all(words in text_of(pane) for words in ("Fits", "Tools", "Thinking", "Does not run", "<b>mamba2"))
    assert set(hub.tokens) == {"Bearer hf_0123456789"}
    hub.refusal = 403, {}
    enter(pane.query, "tiny")
    await until(lambda: "403" in pane.status.text())


async def test_a_dropped_blob_becomes_a_model_whose_thinking_is_switched_for_each_chat(open_window, tmp_path):
    write_scripted_checkpoint(tmp_path / "source", "Hm.</think>Yes")
    file = write_gguf(tmp_path / "file.gguf", tmp_path / "source", tokenizer__chat_template=ABLE_TEMPLATE)
    window = await open_window()
    switch = window.chat.composer.think
    assert switch.isHidden()

    drop(window, put_into_ollama(tmp_path / "store", "thinker", "latest", model=file.read_bytes()))
    await until(switch.isVisible)
    assert window.controller.model == "thinker" and not switch.isChecked()
    await reply_to(window, "One")
    switch.click()
    await reply_to(window, "Two")

    assert [turn.began_in_thinking for turn in window.chat.conversation.turns] == [False, True]
    assert window.chat.composer.meter.usage.context == window.chat.conversation.turns[-1].outcome.context
    window.chat.new_chat()
    await until(lambda: switch.isVisible() and not switch.isChecked())


async def test_a_stronger_model_is_offered_once_the_starter_has_answered(open_window, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 8 * 2**30)
    write_scripted_checkpoint(tmp_path / "starter", "Hello")
    hub.publish(STARTER, tmp_path / "starter")
    window = await open_window()
    window.chat.welcome.starter.button.click()
    await until(lambda: window.controller.model and window.controller.models)
    assert window.suggestion.isHidden()

    await reply_to(window, "Hi")
    await until(window.suggestion.isVisible)
    best = recommended(window.controller.service.device("cpu"), 8 * 2**30)
    assert best.name in window.suggestion.label.text()
    window.suggestion.accept.click()

    await until(lambda: best.address.partition(":")[0] in window.notice.label.text())  # which this hub lacks
