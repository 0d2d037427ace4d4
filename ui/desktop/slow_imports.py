"""Import on a thread what would hold up the window: the engine's diagnostics and lab, and the server."""

import importlib

from engine import diagnostics, graphs, lab, programs
from engine.base import off_loop


async def import_tools() -> None:
    """Await this before the first use of diagnostics or the lab on the event loop. Later calls return at once."""
    await off_loop(lambda: [getattr(part, name) for part in (diagnostics, graphs, lab, programs) for name in dir(part)])


async def import_server() -> None:
    """Await this before importing the server on the event loop."""
    await off_loop(importlib.import_module, "ui.server.listening")
