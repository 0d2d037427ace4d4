"""On a GPU, the window checks the backend `direct` during a pause, and shows what came of it."""

import pytest

from engine.lab import spot_check
from engine.models.library import Library
from engine.models.loop import building
from tests.support import until
from tests.webgpu.conftest import vulkan  # noqa: F401
from tests.webgpu.test_direct import attending_wrongly
from ui.desktop.lab import verdict


@pytest.fixture
async def window(open_window, home, checkpoint, monkeypatch):
    async def time_a_turn(_, plan):
        return 1 if plan.is_direct else 2

    monkeypatch.setattr(spot_check, "_time_a_turn", time_a_turn)
    monkeypatch.setattr(verdict, "QUIET_MS", 50)
    Library(home / "models").add(checkpoint, None, "fp32", "webgpu", lambda _: None)
    window = await open_window()
    window.controller.device = "gpu:0"
    return window


async def test_a_loop_that_passes_takes_over(window):
    side, shown = window.side, []
    window.controller.happened.connect(lambda _: shown.append(side.backend.text()))

    window.controller.load()
    await until(lambda: side.backend.text() == "Backend: Direct" and side.comparison.title.text() == "Matches the CPU")

    assert "Backend: GenAI" in shown and "2.0 times as fast" in side.backend_reason.text()
    assert side.comparison.report.isHidden() and side.comparison.again.isHidden()


async def test_a_loop_that_is_wrong_is_not_used_and_its_report_is_offered(window, monkeypatch):
    side, reported = window.side, []
    monkeypatch.setattr(building, "queued_graphs", attending_wrongly)
    window.controller.report_requested.disconnect()
    window.controller.report_requested.connect(reported.append)

    window.controller.load()
    await until(lambda: side.comparison.report.isVisibleTo(side))
    side.comparison.report.click()

    assert side.backend.text() == "Backend: GenAI" and "computed wrong results" in side.backend_reason.text()
    assert [(run.case.backend, run.outcome.status) for run in reported] == [("direct", "error")]
