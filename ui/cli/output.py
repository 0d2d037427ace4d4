"""What the commands share for printing. Results go to standard output, and progress and problems to standard error."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO, TypeVar

import click

from engine.base import Progress
from ui.progress_text import ProgressText

if TYPE_CHECKING:
    from rich.status import Status

    from engine.case import Finding

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, also on failure.")
device_option = click.option(
    "--device", default="auto", metavar="auto|cpu|gpu:N|webgpu:N", help="The device to use: see 'dmlchat devices'."
)
runtime_option = click.option(
    "--runtime",
    metavar="VERSION",
    help="The release of onnxruntime-genai to use. It is installed if it is missing: see 'dmlchat runtimes'.",
)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LINE_INTERVAL_S = 2.0
_PIPED_COLUMNS = 120


def option_group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return one decorator that adds all these options to a command. Its help lists them in this order."""

    def add_to(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_to


def list_by_default(context: click.Context, list_command: click.Command, as_json: bool) -> None:
    """Run a group's `list` command if no subcommand was given.

    Otherwise pass on a --json that came before the subcommand's name, as in `dmlchat models --json scan`.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_command, as_json=as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


def write(text: str, stream: TextIO | None = None) -> None:
    """Write text at once, by default to standard output.

    If the stream is a terminal, control characters are removed: it would obey those in a model's reply or in a log.
    """
    stream = stream or sys.stdout
    try:
        stream.write(_CONTROL.sub("", text) if stream.isatty() else text)
        stream.flush()
    except OSError as error:
        _discard(stream)
        if stream is not sys.stderr:  # the result can still be delivered when the notes beside it cannot
            raise OutputError(error.errno, error.strerror) from error


class OutputError(OSError):
    """Standard output cannot be written to: its reader has gone, or its disk is full."""


def _discard(stream: TextIO) -> None:
    """Send all further output of a broken stream nowhere. Python would otherwise try it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(text: str) -> None:
    """Write a line to standard error."""
    write(f"{text}\n", sys.stderr)


def fields_of(record: Any) -> dict[str, Any]:
    """Return the fields of one of the engine's records by name, so that more can be printed beside them."""
    return {name: getattr(record, name) for name in record.__struct_fields__}


def print_json(document: Any, *, one_line: bool = False) -> None:
    """Print a document as JSON. It is pure ASCII, so it survives whichever code page a shell reads the pipe with."""
    import msgspec  # slow to import, and `dmlchat --help` does without it

    write(json.dumps(msgspec.to_builtins(document, enc_hook=str), indent=None if one_line else 2) + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    # rich is slow to import, and only tables and a terminal's progress line need it.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_CONTROL.sub("", cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPED_COLUMNS, color_system=None)
    with console.capture() as captured:
        console.print(table)
    write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def format_findings(findings: Iterable[Finding]) -> str:
    """Return the findings as wrapped text, with a paragraph for each. Without findings, the text is empty."""

    def paragraph(finding: Finding) -> str:
        parts = {
            "Cause": f"{finding.cause} {finding.evidence}",
            "Fix": finding.fix,
            "Affects": finding.affects,
            "See": finding.link,
        }
        level = "" if finding.level == "problem" else f", {finding.level}"
        lines = (
            textwrap.fill(
                text.strip(),
                100,
                initial_indent=f"  {name + ':':9}",
                subsequent_indent=" " * 11,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for name, text in parts.items()
            if text
        )
        return "\n".join([f"{finding.title} [{finding.id}{level}]", *lines])

    return "\n\n".join(map(paragraph, findings))


class ProgressLine:
    """Shows progress on standard error: as one live line on a terminal, and otherwise as a new line now and then."""

    def __init__(self) -> None:
        self._text = ProgressText()
        self._status: Status | None = None
        self._printed_at_s = 0.0
        self._task = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.clear()
        if kind is KeyboardInterrupt and self._task == "download":
            warn("The download will resume when you run the command again.")

    def __rich__(self) -> Any:
        from rich.text import Text  # slow to import: see print_table

        return Text(self._line())

    def show(self, progress: Progress) -> None:
        if progress.is_notice:
            self.clear()
            warn(f"Note: {progress.label}")
            return
        is_new, self._task = self._text.update(progress), progress.task
        if not sys.stderr.isatty():
            if is_new or time.monotonic() - self._printed_at_s > _LINE_INTERVAL_S:
                self._printed_at_s = time.monotonic()
                warn(f"{progress.label}..." if is_new else self._line())
        elif self._status is None:
            from rich.console import Console  # slow to import: see print_table

            self._status = Console(stderr=True).status(self)
            self._status.start()

    def clear(self) -> None:
        self._text.update(None)
        if self._status:
            self._status.stop()
            self._status = None

    def _line(self) -> str:
        latest = self._text.latest
        return f"{latest.label}: {self._text.detail()}" if latest else ""
