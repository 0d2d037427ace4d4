"""Run a command's coroutine with the engine, show its progress, and leave no worker behind."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from engine.base import Reporter
from engine.events import Event, Progress, ProgressEnded
from ui.cli.output import ProgressLine, warn

if TYPE_CHECKING:
    from engine.service import Service

T = TypeVar("T")


def open_service(on_event: Callable[[Event], None] = lambda _: None) -> Service:
    """Build the engine. Commands import it only here, so that `dmlchat --help` stays quick."""
    from engine.service import Service

    return Service(on_event)


def with_service(work: Callable[[Service, Reporter], Awaitable[T]]) -> T:
    """Run `work` on an event loop, after warning of whatever is wrong with the settings or the library."""
    import asyncio  # as slow to import as all that `dmlchat --help` needs

    async def main(line: ProgressLine) -> T:
        def on_event(event: Event) -> None:
            if isinstance(event, Progress):
                line.show(event)
            elif isinstance(event, ProgressEnded):
                line.clear()

        async with open_service(on_event) as service:
            for problem in service.problems():
                warn(problem)
            return await work(service, line.show)

    with ProgressLine() as line:
        return asyncio.run(main(line))


@contextlib.contextmanager
def on_ctrl_c(stop: Callable[[], None]) -> Iterator[None]:
    """Within the block, have Ctrl+C call `stop` on the running event loop instead of ending the command."""
    import asyncio  # as above

    loop = asyncio.get_running_loop()
    previous = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stop))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
