"""Helpers that the tests share."""

import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from engine.case import Case, Message, ModelRef, Options

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the outside test data in ../shared")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or symbolic links")


def case(model, prompt="Hello", device="cpu", adapter=None, **options):
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    options = Options(**{"max_tokens": 8, **options})
    return Case(model=ModelRef(str(model)), device=device, adapter=adapter, messages=messages, options=options)


def on(backend, question):
    return replace(question, backend=backend)


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


async def stop_and_keep_the_worker(host, question):
    """Stop a reply with the app's own short grace, and return its Outcome.

    A busy machine can make a sound worker miss the grace once, so it gets three tries. One that is slow to heed Stop
    misses them all.
    """
    for _ in range(3):
        async with host.submit(question) as reply:
            await until(lambda: reply.so_far().text)
            pid = host.worker_pid
        if host.worker_pid == pid:
            return await reply.outcome
    raise AssertionError("the worker never answered Stop in time")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Events(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    async def wait_for(self, kind, count=1):
        await until(lambda: len(self.of(kind)) >= count)
        return self.of(kind)[count - 1]


def command(*arguments):
    return [sys.executable, str(ROOT / "main.py"), *map(str, arguments)]


def dmlchat(*arguments, stdin=b"", **options):
    done = subprocess.run(command(*arguments), input=stdin, capture_output=True, **options)
    done.stdout, done.stderr = (data.decode().replace("\r\n", "\n") for data in (done.stdout, done.stderr))
    assert "Traceback" not in done.stderr, done.stderr
    return done


def dmlchat_json(*arguments, status=0, **options):
    done = dmlchat(*arguments, "--json", **options)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def serve_command(*arguments, **options):
    """Yield the process of `dmlchat serve`, with its `url`."""
    line = command("serve", "--port", 0, "--json", *arguments)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            process.url = json.loads(process.stdout.readline())["url"]
            yield process
        finally:
            process.kill()
