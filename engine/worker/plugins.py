"""Load an execution provider that comes as a plug-in."""

import importlib
import os

from engine.shared_types import Binding


def plugin_path(binding: Binding) -> str:
    """Return the path of the plug-in's library, after setting the variables that steer it to the chosen GPU."""
    assert binding.plugin
    os.environ.update(binding.environment)
    return str(importlib.import_module(binding.plugin).get_library_path())
