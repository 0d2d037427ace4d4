"""Pass a program's output on as it is, and keep a copy. If our stream is a terminal, so is the program's."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable

from engine.inference.worker_log import MixedDecoder

if sys.platform == "win32":
    from engine.windows import console
else:
    import termios

_PIPE_BYTES, _DRAIN_S = 65536, 30.0


class Tap:
    """One output stream of the program. `descriptor` is what the program writes to.

    `target` is the descriptor of ours that gets the same bytes, if any, and `on_line` gets them as lines of text.
    """

    def __init__(self, target: int | None, on_line: Callable[[str], None]) -> None:
        self._target, self._on_line = target, on_line
        self._source, self.descriptor = _channel(target)
        self._reader = threading.Thread(target=self._read, name="program output", daemon=True)
        self._reader.start()

    def close(self) -> None:
        """Wait for the rest of the output, once the program has ended."""
        os.close(self.descriptor)
        self._reader.join(_DRAIN_S)

    def _read(self) -> None:
        decoder = MixedDecoder()
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while data := os.read(self._source, _PIPE_BYTES):
                self._pass_on(data)
                for line in decoder.feed(data):
                    self._on_line(line)
        for line in decoder.flush():
            self._on_line(line)
        os.close(self._source)

    def _pass_on(self, data: bytes) -> None:
        try:
            while data and self._target is not None:
                data = data[os.write(self._target, data) :]
        except OSError:  # its reader has gone, but the report still needs the output
            self._target = None


class ConsoleTap:
    """Stands in for a Tap on a Windows console. The program writes to the console itself, which is read at the end."""

    def __init__(self, target: int, on_line: Callable[[str], None]) -> None:
        self.descriptor, self._on_line = target, on_line
        self._before = self._shown()

    def close(self) -> None:
        for line in added_lines(self._before, self._shown()):
            self._on_line(line)

    def _shown(self) -> list[str]:
        lines: list[str] = []
        if sys.platform == "win32":
            lines = console.shown_lines(self.descriptor)
        return lines


def added_lines(before: list[str], after: list[str]) -> list[str]:
    """Return the lines that a console has gained. Its oldest lines may have scrolled away meanwhile."""
    kept = (
        len(before) - start
        for start in range(len(before))
        if before[start] in after[:1] and before[start:] == after[: len(before) - start]
    )
    return after[next(kept, 0) :]


def open_taps(targets: tuple[int | None, int | None], on_line: Callable[[str], None]) -> list[Tap | ConsoleTap]:
    """Return taps for standard output and standard error. Two that go to one place share a tap, to keep their order."""
    consoles = [target is not None and _is_console(target) for target in targets]
    is_one = (
        targets[0] == targets[1]
        or all(consoles)
        or (sys.platform != "win32" and None not in targets and os.path.sameopenfile(targets[0] or 0, targets[1] or 0))
    )
    return [
        ConsoleTap(target or 0, on_line) if is_console else Tap(target, on_line)
        for target, is_console in list(zip(targets, consoles, strict=True))[: 1 if is_one else 2]
    ]


if sys.platform == "win32":
    _is_console = console.is_console

    def _channel(target: int | None) -> tuple[int, int]:
        return os.pipe()
else:

    def _is_console(descriptor: int) -> bool:
        return False

    def _channel(target: int | None) -> tuple[int, int]:
        if target is None or not os.isatty(target):
            return os.pipe()
        source, descriptor = os.openpty()
        modes = termios.tcgetattr(descriptor)
        modes[1] &= ~termios.OPOST  # the user's own terminal translates the line ends
        termios.tcsetattr(descriptor, termios.TCSANOW, modes)
        termios.tcsetwinsize(descriptor, termios.tcgetwinsize(target))
        return source, descriptor
