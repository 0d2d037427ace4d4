import psutil
import pytest
from PySide6.QtGui import QGuiApplication

from engine.models.library import Library
from tests.support import is_gone, until
from tests.support.window import text_of
from ui.desktop.diagnostics.bar_chart import ChartBar


@pytest.fixture
async def pane(open_window, home, checkpoint):
    Library(home / "models").add(checkpoint, None, "fp32", "cpu", lambda _: None)
    window = await open_window()
    window.show_view(window.diagnostics)
    window.diagnostics.setCurrentWidget(window.diagnostics.bench)
    return window.diagnostics.bench


async def test_the_benchmark_can_be_cancelled_and_then_run_charted_and_copied(pane):
    pane.start.click()
    await until(lambda: pane.activity.label.text().startswith("Measuring") and psutil.Process().children())
    pane.activity.cancel.click()
    await until(pane.start.isEnabled)
    assert not pane.copy.isVisible() and all(is_gone(child.pid) for child in psutil.Process().children())

    pane.start.click()
    await until(pane.copy.isVisible)
    pane.copy.click()

    assert "tok/s" in text_of(pane) and len(pane.findChildren(ChartBar)) >= 5
    assert QGuiApplication.clipboard().text().startswith("tiny (fp32), DML Chat")
