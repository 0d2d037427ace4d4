"""Start a program, follow it, and end what it leaves behind: as its debugger on Windows, or else by keeper.py."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.inference import codes

if sys.platform == "win32":
    from engine.windows.debugger import DEBUG_PROCESS, Debugger
    from engine.windows.processes import Job

GRACE_S = 2.0  # how long its children may outlive the program
_KILL_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]  # added to our own environment
    streams: tuple[int | None, int, int]  # its descriptors; None is our own standard input
    shares_console: bool
    folder: Path  # for scratch files
    working_folder: Path | None
    minidump: Path | None
    should_stop: Callable[[], bool]
    on_debug_output: Callable[[str], None]


@dataclass(frozen=True)
class Ending:
    code: int
    left: list[str]  # the names of the processes that outlived the program, and were ended
    libraries: list[str]  # the paths of all that any of its processes loaded
    fault: Any = None  # the debugger's Fault
    crashed: tuple[int, str] | None = None  # the id and the name of the process that had it
    handled: list[str] = field(default_factory=list)  # the first-chance exceptions that it survived, in words


if sys.platform == "win32":

    def launch(asked: Launch) -> Ending:
        """Run the program to its end, on the calling thread. Raise OSError if it cannot be started."""
        debugger, (stdin, stdout, stderr) = Debugger(asked.on_debug_output, asked.minidump), asked.streams
        process = subprocess.Popen(
            asked.command,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=asked.working_folder,
            env=os.environ | asked.variables | {"_NO_DEBUG_HEAP": "1"},  # that heap would change how it crashes
            creationflags=DEBUG_PROCESS | (0 if asked.shares_console else subprocess.CREATE_NO_WINDOW),
        )

        def has_ended() -> bool:
            return process.pid in debugger.exit_codes or process.poll() is not None  # if we let go of it

        def theirs() -> list[str]:
            return [each.name for each in debugger.alive.values() if each.name.lower() != "conhost.exe"]

        with contextlib.closing(Job(process.pid)):  # the process waits for us at its first event, so none escapes
            debugger.follow(lambda: has_ended() or asked.should_stop())
            until_s = time.monotonic() + GRACE_S
            debugger.follow(lambda: not theirs() or asked.should_stop() or time.monotonic() > until_s)
            left = theirs()
            debugger.end_all()
        until_s = time.monotonic() + _KILL_PATIENCE_S
        debugger.follow(lambda: (has_ended() and not debugger.alive) or time.monotonic() > until_s)
        handled = [
            f"{codes.windows_code(each.code)[0]} in {each.module or 'generated code'}, {count:,}×"
            for each, count in debugger.handled.most_common(20)
        ]
        code, libraries = debugger.exit_codes.get(process.pid, process.poll() or 0), list(debugger.libraries)
        return Ending(code, left, libraries, debugger.fault, debugger.crashed, handled)

else:

    def launch(asked: Launch) -> Ending:
        """Run the program to its end, on the calling thread. Raise OSError if it cannot be started."""
        (theirs, control), (answers, answer), (stdin, stdout, stderr) = os.pipe(), os.pipe(), asked.streams
        # glibc's loader then lists each library that it loads, even in a process that dies at once.
        variables = asked.variables | {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(asked.folder / "loader")}
        keeper = [
            sys.executable,
            "-I",
            str(Path(__file__).with_name("keeper.py")),
            str(theirs),
            str(answer),
            str(GRACE_S),
        ]
        with open(control, "wb") as controlling, open(answers, "rb") as answering:  # noqa: PTH123
            try:
                process = subprocess.Popen(
                    [*keeper, json.dumps(variables), *asked.command],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=asked.working_folder,
                    pass_fds=(theirs, answer),
                    start_new_session=not asked.shares_console,
                )
            finally:
                os.close(theirs)
                os.close(answer)
            while process.poll() is None:
                if asked.should_stop():
                    controlling.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            result = json.loads(answering.read() or '{"error": "the process that watches it was ended"}')
        if "error" in result:
            raise OSError(0, result["error"])
        loaded = (
            found
            for log in asked.folder.glob("loader.*")
            for found in re.findall(rb"calling init: (.+)", log.read_bytes())
        )
        return Ending(
            result["code"],
            result["left"],
            [*dict.fromkeys(os.path.normpath(path.decode("utf-8", "replace")) for path in loaded)],
        )
