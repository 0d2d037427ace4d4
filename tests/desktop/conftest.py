import os

import pytest

from ui.startup import explain_import_error

try:
    from tests.support.window import open_window, qt_loop  # noqa: F401
except ImportError as error:
    if os.environ.get("CI"):
        raise
    pytest.skip(explain_import_error(error), allow_module_level=True)


def pytest_asyncio_loop_factories():
    return {"qt": qt_loop}
