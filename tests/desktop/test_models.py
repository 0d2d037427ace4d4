import shutil

import pytest
from PySide6.QtWidgets import QMessageBox, QPushButton

from engine.events import GpuMemory
from engine.prompt import options
from tests.reference import cases
from tests.support import until
from tests.support.window import cards, choose, choose_in_menu, drop, reply_to, text_of, turns


async def click(widget, text):
    (await until(lambda: [b for b in widget.findChildren(QPushButton) if b.text() == text and b.isVisible()]))[
        0
    ].click()


@pytest.fixture
async def window(open_window, tiny, monkeypatch):
    monkeypatch.setattr(options, "DEFAULT_CONTEXT", 150)  # which ends the tiny model's replies
    window = await open_window()
    window.controller.device = "cpu"
    drop(window, tiny)
    await until(lambda: window.side.loaded)
    return window


async def test_a_dropped_adapter_appears_in_the_dropdown_and_switches_in_mid_conversation(
    window, open_window, tmp_path
):
    drop(window, cases.write_adapter(tmp_path / "poet", "q-and-v"))
    await until(lambda: window.side.adapter.text() == "Adapter: poet" and window.toolbar.adapters.count() == 2)
    worker = window.side.loaded.pid

    with_adapter = await reply_to(window, "Hello")
    assert (await open_window()).controller.adapter == "poet"
    choose(window.toolbar.adapters, "None")
    without = await reply_to(window, "Hello")

    assert "tiny + poet" in with_adapter.footer.text() and "poet" not in without.footer.text()
    assert (window.side.adapter.text(), window.side.loaded.pid) == ("Adapter: none", worker)
    assert with_adapter.reply.text != without.reply.text
    choose_in_menu(with_adapter.more, "Regenerate with another adapter", "None")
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


async def test_the_catalog_follows_the_context_and_the_first_run_recommends(open_window, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 7 * 2**30)
    window = await open_window()
    assert window.chat.welcome.best.name.text().startswith("Phi")

    await click(window.chat.welcome, "See all models")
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

    await until(lambda: "was not loaded" in window.notice.label.text())
    assert "model.onnx.data does not exist" in text_of(cards(window)[0]) and window.side.loaded is None
