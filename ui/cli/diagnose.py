"""The `dmlchat explain`, `doctor` and `report` commands, which help to find out why something failed."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from engine import diagnostics
from engine.base import Reporter
from ui.cli.output import format_findings, json_option, print_json, print_table, runtime_option, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def explain(file: BinaryIO, as_json: bool) -> int:
    """Name the cause of a failure from any program's log, or from the output of 'pip list'.

    If FILE is -, standard input is read. Exits with 1 if a known cause is found. Otherwise it says what it can read
    from the log, and what to do next.
    """

    explanation = diagnostics.explain_log(diagnostics.read_log(file, file.name))
    if as_json:
        print_json(explanation)
    else:
        parts = [
            format_findings(explanation.findings) or explanation.headline,
            "\n".join(_wrapped(f"{name}: {value}") for name, value in explanation.facts().items()),
            "\n".join(["What to do next:", *(_wrapped(f"- {step}") for step in explanation.next_steps)])
            if explanation.next_steps
            else "",
        ]
        write("\n\n".join(filter(None, parts)) + "\n")
    return 1 if explanation.findings else 0


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check the installation, run a built-in model on each device, and compare its result with the CPU's."""
    checkup = with_service(lambda service, report: service.check_up(report))
    if as_json:
        print_json(checkup)
    else:
        rows = ((row.section, row.name, f"{row.value} {row.reason}".strip(), row.verdict) for row in checkup.versions)
        print_table(("Section", "Name", "Value", "Verdict"), rows)
        write("\n")
        tests = ((f"{t.device} ({t.name})", "passed" if t.passed else "FAILED", t.result) for t in checkup.self_tests)
        print_table(("Self-test", "", ""), tests)
        write(f"\n{format_findings(checkup.findings) or 'No problem was found.'}\n")
    return 1 if checkup.findings else 0


@click.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="dmlchat-report.zip", show_default=True)
@click.option(
    "--case",
    "case_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Report on this Case file instead of the last run. It runs without chat's safety checks.",
)
@runtime_option
@click.option("--include-prompts", is_flag=True, help="Include the text of the messages and the replies.")
@click.option("--minidump", is_flag=True, help="On Windows, add a dump if the run crashes. It can hold private text.")
@click.option(
    "--rerun/--no-rerun",
    default=None,
    help="Whether to repeat the run. Default: repeat it, but ask first if it hung the GPU or does not fit into memory.",
)
@json_option
def report(
    out: Path,
    case_path: Path | None,
    include_prompts: bool,
    minidump: bool,
    rerun: bool | None,
    runtime: str | None,
    as_json: bool,
) -> None:
    """Repeat the last run with the debug layers and verbose logs on, and write a zip for a bug report.

    If nothing has run yet, a built-in self-test runs instead. Nothing is uploaded.
    """

    from engine.case import read_case  # slow to import, and `dmlchat --help` does without it

    case = read_case(case_path) if case_path else None

    async def work(service: Service, progress: Reporter) -> diagnostics.Report:
        run = service.run_to_report(case)
        repeat = (
            rerun if rerun is not None else not (risk := diagnostics.risk_of_repeating(run)) or _ask_to_repeat(risk)
        )
        return await service.report(run, progress, repeat=repeat, minidump=minidump, runtime=runtime)

    gathered = with_service(work)
    files = diagnostics.render_report(gathered, include_prompts=include_prompts)
    diagnostics.write_report(files, out)
    if as_json:
        print_json(
            {"path": out.absolute(), "files": list(files), "repeat": gathered.repeat, "findings": gathered.findings}
        )
        return
    notes = [
        f"{diagnostics.report_headline(gathered)}. {diagnostics.repeat_sentence(gathered)}",
        gathered.rerun.error if gathered.rerun and gathered.repeat == "not repeated" else None,
        *(gathered.rerun.notices if gathered.rerun else []),
        format_findings(gathered.findings),
        *(f"The {name} is not available. {step}" for name, step in gathered.layer_steps.items()),
        f"Wrote {out.absolute()}, with {', '.join(files)}. Read it before you share it.",
    ]
    write("\n\n".join(filter(None, notes)) + "\n")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _ask_to_repeat(risk: str) -> bool:
    warn(risk)
    if sys.stdin.isatty():
        return click.confirm("Run it again?", err=True)
    warn("The run is not repeated. Pass --rerun to allow that.")
    return False
