"""Run blocking work on a thread, so that it never holds up the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from engine.base.progress import Progress, Reporter

T = TypeVar("T")
P = ParamSpec("P")


class AbandonedError(Exception):
    """Ends work that nobody waits for any more. Its reporter raises it, the next time that it reports progress."""


def post(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Call `callback` on the loop's thread, unless the app has closed the loop meanwhile."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


async def in_thread(work: Callable[[Reporter], T], on_progress: Reporter = lambda _: None) -> T:
    """Run long `work` on a thread, and pass the progress that it reports to `on_progress` on the loop's thread.

    Cancelling the caller returns at once. The thread is a daemon, unlike an executor's, because a stalled download
    must not keep a closed app alive.
    """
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


async def off_loop(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Call a blocking function that reports no progress, as `in_thread` does."""
    return await in_thread(lambda _: function(*arguments, **keywords))
