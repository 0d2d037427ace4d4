from dataclasses import replace

from PySide6.QtGui import QGuiApplication

from engine.models.library import Library
from engine.providers.directml import format_luid
from tests.support import is_gone, until
from tests.support.models import write_scripted_checkpoint
from tests.support.window import cards, choose, choose_in_menu, reply_to, send, text_of, turns
from tests.wine.machine import DISCRETE, INTEGRATED, WARP, cause_access_violation


async def test_a_switch_of_gpu_restarts_the_worker_there_and_is_remembered_across_a_reboot(
    laptop, open_window, home, tmp_path
):
    write_scripted_checkpoint(tmp_path / "scripted", "Hi 🎉 there")
    Library(home / "models").add(tmp_path / "scripted", None, None, "cpu", lambda _: None)
    window = await open_window()
    assert QGuiApplication.platformName() == "windows"

    await reply_to(window, "Hello")
    first = window.side.loaded
    assert window.side.device.text() == DISCRETE.name and format_luid(DISCRETE.luid) in window.side.evidence.text()
    assert window.side.gpu_memory.value.text() == "64 MB / 6.0 GB"

    choose(window.toolbar.devices, INTEGRATED.name)
    await reply_to(window, "Again")
    assert window.side.device.text() == INTEGRATED.name and format_luid(INTEGRATED.luid) in window.side.evidence.text()
    assert is_gone(first.pid)
    assert [view.reply.text for view in turns(window)] == ["Hi 🎉 there"] * 2

    choose_in_menu(turns(window)[1].more, "Regenerate with another GPU", f"{DISCRETE.name} ({first.device.id})")
    await window.chat.state.reply_over()
    again = turns(window)[1]
    assert DISCRETE.name in again.footer.text() and INTEGRATED.name in again.other.footer.text()

    await window.controller.close()
    laptop.install([replace(DISCRETE, luid=0x7001), replace(INTEGRATED, luid=0x7002), WARP])
    assert (
        (await open_window())
        .toolbar.devices.currentText()
        .startswith(f"{INTEGRATED.name} · integrated · 8.0 GB · driver")
    )


async def test_the_window_names_an_access_violation_and_offers_the_cpu(open_window, model):
    window = await open_window()
    view = await send(window, "Go on")
    await until(lambda: view.reply.pages)

    cause_access_violation(window.side.loaded.pid)
    (card,) = await until(lambda: cards(window))

    assert "0xC0000005" in text_of(card) and "access violation" in text_of(card) and view.reply.text
    next(button for button in card.buttons if button.text() == "Run on the CPU").click()
    await until(lambda: window.side.loaded and window.side.loaded.device.provider == "cpu")
