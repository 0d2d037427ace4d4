"""A second start on the same data folder raises the first window. Each start here is a process of its own."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from engine.base.errors import UserError
from tests.support import ROOT
from ui.desktop import single_window

START = """
import asyncio, faulthandler
from ui.desktop import app, single_window

faulthandler.dump_traceback_later(70, exit=True)  # so that a line which never comes fails the test, and says why
single_window.ANSWER_TIMEOUT_S = 60  # a busy machine is slow to open a window

def bring_to_front(window, original=app.bring_to_front):
    window.showMinimized()
    original(window)
    print("minimised" if window.isMinimized() else "raised", flush=True)

def show_window(original=app.show_window):
    window = original()
    print("opened", flush=True)
    return window

async def show_until_closed(single, original=app._show_until_closed):
    await asyncio.sleep(1)  # the other start connects meanwhile, before there is a window to raise
    await original(single)

app.bring_to_front, app.show_window, app._show_until_closed = bring_to_front, show_window, show_until_closed
print("ended with", app.run_window(), flush=True)
"""


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    with contextlib.ExitStack() as stack:

        def start_():
            app = subprocess.Popen([sys.executable, "-c", START], cwd=ROOT, stdout=subprocess.PIPE, text=True)
            stack.enter_context(app)
            stack.callback(end, app)
            return app

        yield start_


def end(app):
    """Kill a start. In a virtual environment on Windows, Python is the child of the process that was started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(app.pid).children(), psutil.Process(app.pid)] if app.poll() is None else []:
            process.kill()
    app.wait()


def test_of_two_starts_at_once_one_opens_and_a_kill_blocks_no_later_start(start):
    for _ in range(2):
        said = {app.stdout.readline().strip(): app for app in [start(), start()]}

        assert said.keys() == {"opened", "ended with 0"}
        assert said["opened"].stdout.readline().strip() == "raised"
        end(said["opened"])


async def test_a_window_that_does_not_answer_is_named_and_another_folder_has_its_own(home, tmp_path, monkeypatch):
    monkeypatch.setattr(single_window, "ANSWER_TIMEOUT_S", 0.3)
    monkeypatch.setattr(single_window, "_STALE_AFTER_MS", 1)
    first, second, elsewhere = map(single_window.SingleWindow, (home, home, tmp_path / "elsewhere"))
    assert first.claim() and elsewhere.claim()
    first.stop_answering()

    with pytest.raises(UserError, match="already running"):
        second.claim()

    first.release()
    assert second.claim()
    for each in second, elsewhere:
        each.stop_answering()
        each.release()
