"""Run a command, and gather all that can be seen of it from outside and, if it is Python, from inside."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine.base.background import off_loop
from engine.base.errors import UsageError, UserError
from engine.case import LogLine
from engine.inference.worker_log import WorkerLog, classify, debug_lines
from engine.programs import notes
from engine.programs.launch import Ending, Launch, launch
from engine.programs.notes import PythonNotes
from engine.programs.streams import open_taps
from engine.shared_types import Severity
from engine.worker.machine import RELEVANT, file_version

_HOW = "Check its path. For a Python script, put its Python first, as in: python my_script.py"


@dataclass(frozen=True)
class Watched:
    """All that was seen of one run of a program."""

    command: list[str]
    working_folder: Path
    ending: Ending
    was_stopped: bool
    log: list[LogLine]
    libraries: dict[str, str | None]  # the version of each that matters to a report, by its path
    pythons: list[PythonNotes]
    minidump: bytes | None
    has_layers: bool  # whether the debug layers were asked for


class Watcher:
    """Runs one command once. Set the attributes before `run`.

    `console` holds the descriptors of ours to which the program's output and its errors go, and the program then reads
    our standard input. Without it, the program has no console, and reads what `send` gives it.
    """

    def __init__(self, command: list[str], console: tuple[int, int] | None = None) -> None:
        if not command:
            raise UsageError("Give the program to run, such as: python my_script.py")
        self.command, self._console = command, console
        self.on_line: Callable[[LogLine], None] = lambda _: None  # it is called on other threads
        self.variables: dict[str, str] = {}
        self.working_folder: Path | None = None
        self.layers = True  # whether a Python program gets the debug layers
        self.spare_layer: Path | None = None  # a DirectML.Debug.dll for a program that has none
        self.minidump = False
        self.takes_input = False  # whether `send` will be used; otherwise a program without a console reads nothing
        self.timeout_s = math.inf
        self._log, self._lock, self._stop = WorkerLog(), threading.Lock(), threading.Event()
        self._input: int | None = None

    async def run(self) -> Watched:
        """Run the program to its end. Cancelling this ends it, and every process that it started."""
        try:
            return await off_loop(self._run)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the program. `run` still returns what was seen."""
        self._stop.set()

    def send(self, line: str) -> None:
        """Give the program a line of input. This waits if the program has much unread input already."""
        with contextlib.suppress(OSError):
            if self._input is not None:
                os.write(self._input, f"{line}\n".encode())

    def _run(self) -> Watched:
        until_s, folder = time.monotonic() + self.timeout_s, self.working_folder or Path.cwd()
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder} to run the program in. Choose another.")

        def should_stop() -> bool:
            if time.monotonic() > until_s:
                self._stop.set()
            return self._stop.is_set()

        command = [self._program(folder), *self.command[1:]]
        with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as name:
            scratch, inherited = Path(name), os.environ | self.variables
            dump = scratch / "crash.dmp" if self.minidump else None
            variables = self.variables | notes.prepare(
                scratch, inherited, layers=self.layers, spare_layer=self.spare_layer
            )
            variables["ORT_DISABLE_TELEMETRY"] = inherited.get("ORT_DISABLE_TELEMETRY", "1")
            with contextlib.ExitStack() as cleanup:
                stdin = self._open_input(cleanup)
                taps = [
                    cleanup.enter_context(contextlib.closing(tap))
                    for tap in open_taps(self._console or (None, None), self._on_output)
                ]
                streams = stdin, taps[0].descriptor, taps[-1].descriptor
                try:
                    ending = launch(
                        Launch(
                            command,
                            variables,
                            streams,
                            bool(self._console),
                            scratch,
                            self.working_folder,
                            dump,
                            should_stop,
                            self._on_debug_output,
                        )
                    )
                except OSError as error:
                    raise UserError(f"{self.command[0]} could not be started: {error.strerror}. {_HOW}") from error
            for message in notes.read_messages(scratch):
                self._add(*message)
            libraries = {path: file_version(path) for path in ending.libraries if RELEVANT.search(path)}
            data = dump.read_bytes() if dump and ending.fault and dump.exists() else None
            return Watched(
                self.command,
                folder,
                ending,
                self._stop.is_set(),
                self._log.lines(),
                libraries,
                notes.read_notes(scratch),
                data,
                self.layers,
            )

    def _program(self, folder: Path) -> str:
        """Find the program as a shell would. Windows by itself would look beside our own Python first."""
        name = self.command[0]
        if found := shutil.which(str(folder / name) if os.path.dirname(name) else name):  # noqa: PTH120
            return found
        raise UserError(f"There is no program {name} that can be run. {_HOW}")

    def _open_input(self, cleanup: contextlib.ExitStack) -> int | None:
        if self._console:
            return None
        theirs, self._input = os.pipe()
        cleanup.callback(os.close, theirs)
        cleanup.callback(self._close_input) if self.takes_input else self._close_input()
        return theirs

    def _close_input(self) -> None:
        ours, self._input = self._input, None
        if ours is not None:
            os.close(ours)

    def _on_output(self, line: str) -> None:
        source, severity, text = classify(line)
        self._add(source, severity, text) if source == "onnxruntime" else self._add("program", "info", text)

    def _on_debug_output(self, text: str) -> None:
        for line in debug_lines(text):
            self._add(*line)

    def _add(self, source: str, severity: Severity, text: str) -> None:
        with self._lock:
            line = self._log.add(source, severity, text.encode("utf-8", "replace").decode())
        self.on_line(line)
