import asyncio
import shutil

import pytest
from PySide6.QtWidgets import QMessageBox

from engine.events import GpuMemory
from engine.models.catalog import recommended
from engine.models.consent import consent_for
from tests.reference import cases
from tests.support import dmlchat_json, until
from tests.support.models import edit_json
from tests.support.window import cards, choose, choose_in_menu, click, drop, reply_to, text_of, turns
from ui.desktop import controller


@pytest.fixture
async def window(open_window, tiny, monkeypatch):
    monkeypatch.setattr("engine.models.defaults.context_within", lambda *_: 150)  # which ends the tiny model's replies
    window = await open_window()
    window.controller.device = "cpu"
    drop(window, tiny)
    await until(lambda: window.side.loaded)
    return window


async def test_a_dropped_adapter_appears_in_the_dropdown_and_switches_in_mid_conversation(
    window, open_window, tmp_path
):
    drop(window, cases.write_adapter(tmp_path / "poet", "q-and-v"))
    await until(window.suggestion.isVisible)
    window.suggestion.accept.click()
    await until(lambda: window.side.adapter.text() == "Adapter: poet" and window.toolbar.adapters.count() == 2)
    worker = window.side.loaded.pid

    with_adapter = await reply_to(window, "Hello")
    assert (await open_window()).controller.adapter == "poet"
    choose(window.toolbar.adapters, "No adapter")
    without = await reply_to(window, "Hello")

    assert "tiny + poet" in with_adapter.footer.text() and "poet" not in without.footer.text()
    assert (window.side.adapter.text(), window.side.loaded.pid) == ("Adapter: none", worker)
    assert with_adapter.reply.text != without.reply.text
    choose_in_menu(with_adapter.more, "Regenerate with another adapter", "No adapter")
    await window.chat.state.reply_over()
    (again,) = turns(window)
    assert "poet" in again.other.footer.text() and "poet" not in again.footer.text()


async def test_an_adapter_that_cannot_be_applied_is_refused_in_the_window(window, tmp_path):
    drop(window, cases.write_adapter(tmp_path / "dora", "q-and-v", use_dora=True))

    await until(lambda: "DoRA" in window.notice.label.text())
    assert window.controller.adapter is None


async def test_removing_the_chosen_model_asks_ejects_and_leaves_the_users_folder(window, tiny):
    window.show_view(window.models)

    await click(window.models.library, "Remove")
    await click(window.findChild(QMessageBox), "Remove")
    await until(lambda: window.controller.model is None)

    assert window.side.loaded is None and (tiny / "model.onnx").exists()


async def test_download_without_an_address_asks_for_one(open_window, hub):
    window = await open_window()
    window.show_view(window.models)

    await click(window.models.library, "Download")

    assert not window.controller.is_transferring and "Type the address" in window.notice.label.text()


async def test_the_catalog_shows_a_context_that_it_does_not_list(open_window):
    window = await open_window()
    window.controller.set_context(20_480)

    await click(window.chat.welcome, "See all models")

    await until(lambda: window.models.catalog.context.placeholderText() == "20,480 tokens")
    assert window.models.catalog.context.currentIndex() == -1


async def test_the_catalog_follows_the_context_and_the_first_run_recommends(open_window, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 7 * 2**30)
    window = await open_window()
    assert window.chat.welcome.best.name.text() == recommended(window.controller.service.device("cpu"), 7 * 2**30).name

    await click(window.chat.welcome, "See all models")
    await until(lambda: "Fits" in text_of(window.models.catalog))
    before = text_of(window.models.catalog).count("Too large")
    choose(window.models.catalog.context, "32,768")

    await until(lambda: text_of(window.models.catalog).count("Too large") > before)
    assert window.controller.service.settings.values.context == 32768


async def test_the_panel_warns_when_the_model_spills(window):
    for used, spills in (3, True), (1, False):
        window.controller.happened.emit(GpuMemory(used * 2**30, 2 * 2**30))

        assert window.side.spill.isVisible() == spills


async def test_a_model_that_cannot_load_is_mentioned_outside_the_chat_too(window, tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "broken") / "model.onnx.data").unlink()
    window.show_view(window.models)

    drop(window, tmp_path / "broken")
    await until(window.suggestion.isVisible)
    window.suggestion.accept.click()

    await until(lambda: "was not loaded" in window.notice.label.text())
    assert "model.onnx.data does not exist" in text_of(cards(window)[0]) and window.side.loaded is None


@pytest.mark.parametrize("where", ["the failure card", "the library"])
async def test_the_repair_button_mends_a_damaged_model(open_scripted, where):
    window = await open_scripted("Good day")
    await window.controller.service.host.unload()
    (window.controller.service.library.find("scripted").path / "model.onnx.data").write_bytes(b"cut")

    if where == "the library":
        window.show_view(window.models)
        await until(lambda: "Damaged" in text_of(window.models.library))
        await click(window.models.library, "Repair")
        await until(lambda: "Damaged" not in text_of(window.models.library))
        window.show_view(window.chat)
        await reply_to(window, "Hello")
    else:
        await reply_to(window, "Hello")
        await click(cards(window)[0], "Repair")

    await until(lambda: window.chat.conversation.turns[-1].reply == "Good day")


async def test_the_card_asks_before_a_models_code_is_allowed(window, tiny, tmp_path):
    (shutil.copytree(tiny, folder := tmp_path / "native") / "ops.dll").touch()
    edit_json(
        folder / "genai_config.json",
        lambda config: config["model"]["decoder"]["session_options"].update(custom_ops_library="ops.dll"),
    )
    drop(window, folder)
    await until(window.suggestion.isVisible)
    window.suggestion.accept.click()

    await click((await until(lambda: cards(window)))[0], "Allow its code…")
    question = await until(lambda: window.findChild(QMessageBox))
    assert "ops.dll (SHA-256" in question.text() and not consent_for(folder)
    await click(question, "Allow")

    await until(lambda: consent_for(folder))


async def test_the_window_notices_what_another_process_adds_and_moves(open_window, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "WATCH_INTERVAL_S", 0.05)
    window = await open_window()

    await asyncio.to_thread(dmlchat_json, "models", "add", checkpoint, "--device", "cpu")
    await until(lambda: window.toolbar.models.currentText() == "tiny")
    await asyncio.to_thread(dmlchat_json, "models", "move", tmp_path / "drive")

    await until(lambda: [model.home for model in window.controller.models] == [tmp_path / "drive" / "tiny"])
