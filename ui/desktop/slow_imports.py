"""Import the engine's diagnostics and lab on a thread. They bring onnx and numpy, which take seconds."""

from engine import diagnostics, lab
from engine.base import off_loop


async def import_tools() -> None:
    """Await this before the first use of either part on the event loop. Later calls return at once."""
    await off_loop(lambda: [getattr(part, name) for part in (diagnostics, lab) for name in dir(part)])
