"""The Windows tests. tests/wine/run runs them in Windows Python under Wine, on the real DirectML.dll."""

import pytest

from engine.models.library import Library
from tests.support.window import open_window, qt_loop  # noqa: F401
from tests.wine.machine import LAPTOP, Machine


def pytest_asyncio_loop_factories():
    return {"qt": qt_loop}


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """Ask for it before `service` or a window, which list the devices."""
    return Machine(tmp_path, monkeypatch, LAPTOP)


@pytest.fixture
def model(home, checkpoint):
    """The name of a tiny model in the library. It is converted for DirectML when that is first needed."""
    return Library(home / "models").add(checkpoint, None, "fp32", "cpu", lambda _: None).name
