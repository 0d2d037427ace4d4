"""Load an execution provider that comes as a plug-in."""

import contextlib
import importlib
import os
import sys

from engine.shared_types import Binding


def plugin_path(binding: Binding) -> str:
    """Return the path of the plug-in's library, after hiding all GPUs but the chosen one from this process.

    The plug-in cannot be told which GPU to take, and GenAI 0.13 starts it before it passes on a power preference.
    """
    assert binding.plugin
    os.environ.update(binding.environment)
    if sys.platform == "win32" and binding.luid is not None:
        from engine.windows import dxgi  # only a worker on a GPU loads it

        with contextlib.closing(dxgi.Factory()) as factory:
            factory.hide_all_but(binding.luid)
    return str(importlib.import_module(binding.plugin).get_library_path())
