"""The window names the backend, lets the user choose it, and turns to GenAI after a crash."""

import psutil
import pytest

from tests.support import until
from tests.support.window import cards, choose, reply_to, send, settled, text_of
from ui.desktop.chat.settings_dialog import SettingsDialog
from ui.desktop.preferences import Preferences


@pytest.fixture
async def window(open_scripted):
    return await open_scripted("Good day")


async def test_the_settings_force_a_backend_and_reach_the_next_reply(window):
    await reply_to(window, "Hi")
    assert window.side.backend.text() == "Backend: Direct" and "default on the CPU" in window.side.backend_reason.text()

    preferences = Preferences(window.controller, lambda: None, window)
    choose(preferences.backend, "ONNX Runtime GenAI")
    preferences.guess_ahead.setChecked(True)
    window.chat.header.settings.click()
    await settled(window)
    (dialog := window.findChild(SettingsDialog)).fields["min_p"].setText("0.1")
    dialog.apply.click()
    await reply_to(window, "Again")

    run = window.controller.service.run_to_report()
    assert (run.outcome.backend, run.outcome.text) == ("genai", "Good day")
    assert (run.case.options.guess_ahead, run.case.options.min_p) == (True, 0.1)
    assert window.side.backend.text() == "Backend: GenAI"


async def test_after_a_crash_of_direct_the_next_reply_uses_genai_until_the_user_tries_again(window):
    side, host = window.side, window.controller.service.host
    choose(window.toolbar.models, "tiny")
    await send(window, "Hi")
    await until(lambda: host.replies and host.replies[0].so_far().text)

    psutil.Process(host.worker_pid).kill()
    await until(lambda: side.comparison.again.isVisibleTo(side))

    assert len(cards(window)) == 1 and "The next one uses GenAI" in text_of(window.chat.transcript)
    assert side.backend.text() == "Backend: GenAI" and "direct backend failed" in side.backend_reason.text()
    side.comparison.again.click()
    await until(lambda: side.backend.text() == "Backend: Direct" and not side.comparison.isVisibleTo(side))
