"""The ways in which the worker can run a model. Each is a module here, with a class that implements Backend."""

import importlib

from engine.worker.backends.interface import Backend

_CLASSES = {"genai": ("genai", "GenaiBackend"), "direct": ("direct.backend", "DirectBackend")}


def open_backend(name: str) -> Backend:
    """Import a backend, and with it the runtime that it needs. Only the chosen one is ever imported."""
    module, kind = _CLASSES[name]
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), kind)()
    return backend
