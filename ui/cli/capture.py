"""The `dmlchat capture` command, which runs the user's own program and ends with its diagnosis and its report."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine import base, diagnostics, inference, programs
from engine.base import Reporter
from ui.cli.diagnose import include_model_option, out_option, save_report
from ui.cli.output import format_findings, json_option, print_json, print_table, warn, write
from ui.cli.running import on_ctrl_c, with_service

if TYPE_CHECKING:
    from engine.case import Outcome
    from engine.service import Service

_SHOWN_FRAMES = 8
_JSON_FIELDS = (
    "status", "exit", "findings", "libraries", "stage", "error", "crash", "device", "model", "layers", "notices",
)  # fmt: skip


@click.command(context_settings={"allow_interspersed_args": False})
@out_option
@click.option(
    "--minidump", is_flag=True, help="On Windows, add a dump if the program crashes. It can hold private text."
)
@include_model_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="End a program that runs for longer than this.",
)
@json_option
@click.argument("command", metavar="-- PROGRAM [ARGS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def capture(
    out: Path,
    minidump: bool,
    include_model: diagnostics.ModelPart | None,
    timeout: float | None,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Run any program that uses the runtime, say why it failed, and write a zip for a bug report.

    The program keeps its console and its input. With --json, its output goes to standard error. The first Ctrl+C goes
    to the program, and the second ends it. Exits with 1 if it fails, or if a problem is found. Nothing is uploaded.
    """
    base.require_destination(out)  # now, and not after a run that took an hour
    watcher = programs.Watcher(list(command), ((sys.stderr if as_json else sys.stdout).fileno(), sys.stderr.fileno()))
    watcher.minidump, watcher.timeout_s = minidump, timeout or watcher.timeout_s
    interrupts = []

    def on_interrupt() -> None:
        interrupts.append(True)
        if len(interrupts) > 1:
            watcher.stop()
        else:
            warn("\nPress Ctrl+C again to end the program.")

    async def work(service: Service, progress: Reporter) -> tuple[diagnostics.Report, dict[str, bytes]]:
        with on_ctrl_c(on_interrupt):
            report = await service.capture(watcher, progress)
        return report, save_report(service, report, out, include_prompts=False, model=include_model)

    report, files = with_service(work)
    outcome, program = report.original, report.program
    assert outcome and program
    if as_json:
        added = {"handled": program.handled, "packages": program.packages, "layer_steps": report.layer_steps}
        fields = {name: getattr(outcome, name) for name in _JSON_FIELDS}
        print_json(fields | added | {"path": out.absolute(), "files": list(files)})
    else:
        _print_diagnosis(report, outcome, program.handled)
        write(f"\nWrote {out.absolute()}, with {', '.join(files)}.\n")
        write("It holds the program's output, so read it before you share it.\n")
    return 0 if outcome.status == "ok" and not outcome.findings else 1


def _print_diagnosis(report: diagnostics.Report, outcome: Outcome, handled: list[str]) -> None:
    facts = inference.outcome_facts(outcome) | ({"Model": outcome.model} if outcome.model else {})
    stack = outcome.crash.native_stack[:_SHOWN_FRAMES] if outcome.crash else []
    lines = [
        *(f"  {name}: {' '.join(value.split())[:400]}" for name, value in facts.items() if name != "Stage"),
        *([f"  Native stack: {', '.join(stack)}"] if stack else []),
        *(f"  Handled by the program, so not the cause: {each}" for each in handled[:3]),
        *(f"  {notice}" for notice in outcome.notices),
    ]
    unknown = (
        ""
        if outcome.status == "ok"
        else "No known cause was found. issue.md in the report is ready for the runtime's makers."
    )
    probe = (
        f'To find the node at fault, run: dmlchat probe "{outcome.model}"'
        if report.case.graph and outcome.status != "ok"
        else ""
    )
    steps = (f"To get the {name}: {step}" for name, step in report.layer_steps.items() if outcome.status != "ok")
    parts = [
        "\n".join([f"{diagnostics.report_headline(report)}.", *lines]),
        format_findings(outcome.findings) or unknown,
        probe,
        *steps,
    ]
    write("\n" + "\n\n".join(filter(None, parts)) + "\n")
    if outcome.libraries:
        write("\n")
        print_table(
            ("Version", "Library that it loaded"),
            ((version or "-", path) for path, version in outcome.libraries.items()),
        )
