"""Run a command's coroutine against the engine, show its progress, and end the worker process afterwards."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from engine.base import Reporter
from ui.cli.output import ProgressLine, warn

if TYPE_CHECKING:
    from engine.events import Event
    from engine.service import Service

T = TypeVar("T")


def open_service(on_event: Callable[[Event], None] = lambda _: None) -> Service:
    """Return the engine's Service, through which commands do their work."""
    from engine.service import Service  # imported only here, so that `dmlchat --help` stays quick

    return Service(on_event)


def with_service(work: Callable[[Service, Reporter], Awaitable[T]]) -> T:
    """Run `work` on a new event loop and return its result. It gets the Service, and a callback for progress.

    Whatever is wrong with the settings, the devices or the library is printed first.
    """
    import asyncio  # importing it at the top would double the import time of `dmlchat --help`

    from engine.events import Progress, ProgressEnded  # likewise slow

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
def on_ctrl_c(stop: Callable[[], object], *, also: tuple[str, ...] = ()) -> Iterator[None]:
    """Within the block, have Ctrl+C call `stop` on the running event loop instead of ending the command.

    `also` names further signals to treat in this way, where the system has them.
    """
    import asyncio  # slow to import: see with_service

    loop = asyncio.get_running_loop()
    numbers = [getattr(signal, name) for name in ("SIGINT", *also) if hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
