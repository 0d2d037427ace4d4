"""Start a worker process, serve its pipes, and see to it that it dies with the app.

Threads serve the pipes, so a busy worker never blocks the event loop, and Qt's loop behaves like asyncio's own.
"""

import asyncio
import contextlib
import functools
import importlib.util
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import psutil

from engine.base.background import post
from engine.inference.worker_log import MixedDecoder
from engine.runtimes.store import Runtime
from engine.worker import protocol

if sys.platform == "win32":
    from engine.windows import processes as windows_processes
    from engine.windows.debugger import Debugger

_BOOT = Path(__file__).parents[1] / "worker" / "boot.py"
_DRAIN_S = 2.0
_PIPE_BYTES = 65536
_TRICKLE_BYTES, _GATHER_S = 1024, 0.005
# Each time that we wake, one of the worker's threads loses its core, and the others wait for it. Tokens therefore
# gather in the pipe, where a crash cannot lose them.
_GATHER_TOKENS_S = 0.05


class WorkerProcess:
    """One worker process. `responses` holds its messages, and None once it has ended and all its output is read."""

    def __init__(self, on_output: Callable[[str], None], environment: dict[str, str], runtime: Runtime | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_output = on_output
        self.responses: asyncio.Queue[protocol.Response | None] = asyncio.Queue()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.debugger: Any = None
        self._interpreter: psutil.Process | None = None
        site = [str(runtime.site)] if runtime and runtime.site else []
        python = [runtime.python if runtime else sys.executable, "-E", "-P", "-u", "-X", "utf8", *["-S"] * len(site)]
        lent = _lent_packages() if runtime and runtime.site and not runtime.is_limited else []
        # Started from the loop's thread on purpose: on Linux the worker dies with the thread that started it.
        self._popen = subprocess.Popen(
            [*python, str(_BOOT), str(os.getpid()), *site, *lent],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # With huge pages, the first few tokens would make most of the CPU's KV cache take memory.
            env={**os.environ, **environment, "ORT_DISABLE_TELEMETRY": "1", "NUMPY_MADVISE_HUGEPAGE": "0"},
            # Ctrl+C in a terminal is ours to handle, and a window must not open a console.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.pid = self._popen.pid
        self._parent_watch = start_parent_watch(self.pid) if sys.platform not in ("win32", "linux") else None
        self._readers = [
            _thread(self._read_responses, self._popen.stdout),
            _thread(self._read_output, self._popen.stderr),
        ]
        _thread(self._write, self._popen.stdin)
        _thread(self._wait)

    def adopt(self, pid: int) -> None:
        """Learn the interpreter's own id, which is not the one we started when that was a venv's launcher."""
        self.pid = pid
        with contextlib.suppress(psutil.NoSuchProcess):
            self._interpreter = psutil.Process(pid)
            if sys.platform == "win32":
                job = windows_processes.Job(pid)
                self.exited.add_done_callback(lambda _: job.close())

    async def debug(self, on_text: Callable[[str], None], minidump: Path | None) -> None:
        """On Windows, become the worker's debugger for the rest of its life. Raises OSError if that is refused."""
        if sys.platform == "win32":
            attached: Future[None] = Future()
            attached.set_running_or_notify_cancel()
            debugger = Debugger(lambda text: post(self._loop, functools.partial(on_text, text)), minidump)

            def debug() -> None:
                try:
                    debugger.attach(self.pid, lambda: attached.set_result(None))
                    raise ProcessLookupError("the worker has ended")
                except OSError as error:
                    if not attached.done():
                        attached.set_exception(error)

            self.debugger = debugger
            self._readers.append(_thread(debug))
            await asyncio.wrap_future(attached)

    def send(self, request: protocol.Request) -> None:
        self._outbox.put(protocol.encode(request))

    def kill(self) -> None:
        """End the process at once. The worker has nothing to save, and cannot listen to a request while it computes."""
        if self._interpreter:
            with contextlib.suppress(psutil.Error):
                self._interpreter.kill()
        with contextlib.suppress(OSError):
            self._popen.kill()

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # a dead worker is reported by _wait
            while (data := self._outbox.get()) is not None:
                pipe.write(data)
                pipe.flush()

    def _read_responses(self, pipe: IO[bytes]) -> None:
        rest = b""
        with pipe:
            while data := os.read(pipe.fileno(), _PIPE_BYTES):
                *lines, rest = (rest + data).split(b"\n")
                parts = [protocol.split(line) for line in lines]
                post(self._loop, functools.partial(self._take_responses, parts))
                if parts and isinstance(parts[-1][1], protocol.Token):
                    time.sleep(_GATHER_TOKENS_S)
        post(self._loop, functools.partial(self._take_responses, [protocol.split(rest)]))

    def _take_responses(self, parts: list[tuple[bytes, protocol.Response | None]]) -> None:
        for other, message in parts:
            if other.strip():  # the Python stack of a crash
                self._on_output(other.decode("utf-8", "replace").rstrip())
            if message:
                self.responses.put_nowait(message)

    def _read_output(self, pipe: IO[bytes]) -> None:
        decoder = MixedDecoder()
        with pipe:
            while data := os.read(pipe.fileno(), _PIPE_BYTES):
                if lines := decoder.feed(data):
                    self._deliver(lines)
                if len(data) < _TRICKLE_BYTES:  # on Windows, ONNX Runtime writes its log a character at a time
                    time.sleep(_GATHER_S)
        self._deliver(decoder.flush())

    def _deliver(self, lines: list[str]) -> None:
        def deliver() -> None:
            for line in lines:
                self._on_output(line)

        post(self._loop, deliver)

    def _wait(self) -> None:
        code = self._popen.wait()
        self._outbox.put(None)
        if self._parent_watch:
            self._parent_watch.communicate(b"\n")
        for reader in self._readers:
            reader.join(_DRAIN_S)
        post(self._loop, functools.partial(self._finish, code))

    def _finish(self, code: int) -> None:
        self.exited.set_result(code)
        self.responses.put_nowait(None)


def _lent_packages() -> list[str]:
    """Return the folders of the app's own packages that work beside any current release of the runtime."""
    found = map(importlib.util.find_spec, ("onnxruntime_ep_webgpu", "llguidance"))
    return [str(Path(spec.origin).parent) for spec in found if spec and spec.origin]


def start_parent_watch(pid: int) -> subprocess.Popen[bytes]:
    """Start a shell that kills `pid` if the app dies, which it learns from a pipe. macOS has no signal for that."""
    command = ["/bin/sh", "-c", 'read -r _ || kill -KILL "$0"', str(pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"worker{target.__name__}", daemon=True)
    thread.start()
    return thread
