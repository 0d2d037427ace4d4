"""Run blocking work off the event loop, with progress, so that cancelling the caller returns at once."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from engine.events import Progress, Reporter

T = TypeVar("T")


class AbandonedError(Exception):
    """Raised inside the work, by its reporter, once nobody waits for the result."""


def post(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call back on the loop's thread, unless the app has closed the loop meanwhile."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


async def in_thread(work: Callable[[Reporter], T], on_progress: Reporter = lambda _: None) -> T:
    """The thread is a daemon, unlike an executor's: a stalled download must not keep a closed app alive."""
    loop = asyncio.get_running_loop()
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()
    abandoned = threading.Event()

    def report(progress: Progress) -> None:
        if abandoned.is_set():
            raise AbandonedError
        post(loop, lambda: None if abandoned.is_set() else on_progress(progress))

    def run() -> None:
        try:
            result.set_result(work(report))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="background work", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        abandoned.set()
