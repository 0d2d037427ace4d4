"""Explain a log in a process of its own. On a thread, a long log would keep Python's lock from the window."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.diagnostics.explain import Explanation, check_length, explain_log

_START = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as child; child.serve()"
_ROOT = Path(__file__).parents[2]


async def explain_in_process(text: str) -> Explanation:
    """Do as `explain_log`. The process ends when the caller is cancelled, and when the app dies."""
    check_length(text)
    started: list[subprocess.Popen[bytes]] = []
    abandoned = threading.Event()

    def ask() -> Explanation:
        with subprocess.Popen(
            [sys.executable, "-E", "-P", "-c", _START, str(_ROOT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl+C in a terminal is the app's to handle
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process:
            started.append(process)
            assert process.stdin and process.stdout
            answer = b""
            with contextlib.suppress(OSError), process.stdin:  # a process that died is told by its missing answer
                if not abandoned.is_set():
                    data = text.encode("utf-8", "ignore")
                    process.stdin.writelines([b"%d\n" % len(data), data])
                    process.stdin.flush()
                    answer = process.stdout.read()
        if process.returncode or not answer:
            raise UserError(
                f"The process that reads the log ended with code {process.returncode}. "
                "Try again, or run 'dmlchat explain FILE' in a terminal."
            )
        return msgspec.json.decode(answer, type=Explanation)

    try:
        return await off_loop(ask)
    finally:
        abandoned.set()
        for process in started:
            process.kill()


def serve() -> None:
    """Be the child process: read one log from standard input, and write its explanation to standard output."""
    text = sys.stdin.buffer.read(int(sys.stdin.buffer.readline())).decode()
    threading.Thread(target=_end_with_the_app, daemon=True).start()
    sys.stdout.buffer.write(msgspec.json.encode(explain_log(text)))
    sys.stdout.buffer.flush()
    os._exit(0)  # an ordinary exit could wait for the thread that is reading


def _end_with_the_app() -> None:
    """Wait until standard input closes, which every system sees to when the app dies, however it does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
