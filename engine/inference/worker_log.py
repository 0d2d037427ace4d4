"""Turn the worker's output into lines with a source and a severity, and keep a bounded number of them."""

import re
import time
from collections import deque

from engine.case import LogLine
from engine.shared_types import Severity

HEAD_LINES, TAIL_LINES, LINE_CHARACTERS = 1000, 4000, 4000

_WIDE_START = re.compile(rb"[\x01-\x7f]\x00")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ORT_LINE = re.compile(r"\d{4}-\d\d-\d\d [\d:.]+ \[([VIWEF]):onnxruntime[^,]*, (\S+) [^\]]*\](.*)")
_ORT_SEVERITIES: dict[str, Severity] = {"V": "verbose", "I": "info", "W": "warning", "E": "error", "F": "error"}
# This leaves out the advice to switch Direct3D's layer on, which DirectML gives even without its own layer.
_DIRECTML_LAYER = re.compile(r"DirectML\.Debug\.dll!|STRING_FROM_APPLICATION|^\[DIRECTML \w+\](?!.*enable the D3D)")
_DEBUG_ERROR = re.compile(r"ERROR|CORRUPTION|tid\(\w+\) [89A-F][0-9A-F]{7}")
_PYTHON = re.compile(r'Traceback \(|  File "|    +\S|Fatal Python error|Windows fatal|(Current t|T)hread 0x|\w+Error: ')


class MixedDecoder:
    """Split a stream into lines. On Windows, ONNX Runtime writes UTF-16 lines between everyone else's 8-bit ones."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> list[str]:
        self._pending += data
        lines = []
        while (line := self._take_line()) is not None:
            lines.append(line)
        if len(self._pending) > 16 * LINE_CHARACTERS:
            lines += self.flush()
        return [text for line in lines if (text := _COLOUR.sub("", line).strip("\r\n\0"))]

    def flush(self) -> list[str]:
        rest, self._pending = self._pending.replace(b"\0", b""), b""
        return [_COLOUR.sub("", rest.decode("utf-8", "replace"))] if rest.strip() else []

    def _take_line(self) -> str | None:
        end = self._pending.find(b"\n")
        wide = _WIDE_START.search(self._pending, 0, end + 2 if end >= 0 else len(self._pending))
        if wide and wide.start() == 0:
            end = self._pending.find(b"\n\0")
            while end >= 0 and end % 2:
                end = self._pending.find(b"\n\0", end + 1)
            return self._take(end + 2, "utf-16-le") if end >= 0 else None
        if wide:  # 8-bit text that ended without a newline
            return self._take(wide.start(), "utf-8")
        return self._take(end + 1, "utf-8") if end >= 0 else None

    def _take(self, count: int, encoding: str) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken.decode(encoding, "replace")


def classify(text: str) -> tuple[str, Severity, str]:
    """Return the source, the severity and the text of a line that the worker printed."""
    if match := _ORT_LINE.search(text):  # drop its timestamp, as the log has its own
        return "onnxruntime", _ORT_SEVERITIES[match[1]], f"{text[: match.start()]}{match[3].strip()} [{match[2]}]"
    if _PYTHON.match(text):
        return "python", "error", text
    return "genai", "warning" if "warning" in text[:20].lower() else "info", text


def debug_lines(text: str) -> list[tuple[str, Severity, str]]:
    """Return the source, the severity and the text of each line of the output that we received as a debugger."""
    lines = (line for line in text.splitlines() if line.strip() and not _is_refusal_of_our_layer(line))
    return [(*classify_debug_output(line), line) for line in lines]


def _is_refusal_of_our_layer(text: str) -> bool:
    """Return whether DirectML is only refusing a debug layer that we asked for, which would read like a failure."""
    return "DmlDeviceFactory" in text and ("887A002D" in text or "8007007E" in text)


def classify_debug_output(text: str) -> tuple[str, Severity]:
    """Return the source and the severity of a line that we received as the worker's debugger."""
    severity: Severity = "warning" if "WARNING" in text else "error" if _DEBUG_ERROR.search(text) else "info"
    if _DIRECTML_LAYER.search(text):
        return "dml-layer", severity
    return "d3d12-layer" if text.startswith("D3D12 ") else "debugger", severity


class WorkerLog:
    """A worker's log. A long one keeps its start, which shows the set-up, and its end, which shows the failure."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._head: list[LogLine] = []
        self._tail: deque[LogLine] = deque(maxlen=TAIL_LINES)
        self._count = 0

    def add(self, source: str, severity: Severity, text: str) -> LogLine:
        if len(text) > LINE_CHARACTERS:
            text = f"{text[: LINE_CHARACTERS // 2]} […] {text[-LINE_CHARACTERS // 2 :]}"
        return self.append(LogLine(round(time.monotonic() - self._started, 3), source, severity, text))

    def append(self, line: LogLine) -> LogLine:
        (self._head if len(self._head) < HEAD_LINES else self._tail).append(line)
        self._count += 1
        return line

    def lines(self) -> list[LogLine]:
        dropped = self._count - len(self._head) - len(self._tail)
        gap = [LogLine(self._tail[0].seconds, "app", "info", f"[{dropped} lines left out]")] if dropped else []
        return [*self._head, *gap, *self._tail]
