"""Run an engine that the app is compared with in a process of its own, so that it shares no threads or memory."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

_peer: Any = None


class Apart:
    """Builds the object `make(*arguments)` in a child process, and calls its methods there."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self._pool.submit(_make, make, arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()


def _make(make: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
    global _peer
    _peer = make(*arguments)
    return os.getpid()


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_peer, method)(*arguments)
