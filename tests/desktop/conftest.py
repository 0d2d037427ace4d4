import os

import pytest

from engine.models.library import Library
from tests.support.models import write_scripted_checkpoint
from ui.startup import explain_import_error

try:
    from tests.support.window import open_window, qt_loop  # noqa: F401
except ImportError as error:
    if os.environ.get("CI"):
        raise
    pytest.skip(explain_import_error(error), allow_module_level=True)


def pytest_asyncio_loop_factories():
    return {"qt": qt_loop}


@pytest.fixture
def open_scripted(open_window, home, tiny, tmp_path):
    async def open_(reply, after=None):
        """With two models: "scripted" gives `reply`, and "tiny" goes on until it is stopped."""
        write_scripted_checkpoint(tmp_path / "scripted", reply, after)
        for folder in tmp_path / "scripted", tiny:
            Library(home / "models").add(folder, None, "fp32", "cpu", lambda _: None)
        window = await open_window()
        window.controller.device = "cpu"
        return window

    return open_
