"""dmlchat explain, doctor and report"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from engine import diagnostics
from engine.case import read_case
from engine.events import Reporter
from ui.cli.output import format_findings, json_option, print_json, print_table, runtime_option, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def explain(file: BinaryIO, as_json: bool) -> int:
    """Name the cause in anyone's log or pip list (- reads standard input). Exits with 1 if it finds one."""

    explanation = diagnostics.explain_log(diagnostics.read_log(file, file.name))
    if as_json:
        print_json(explanation)
    else:
        write(f"{format_findings(explanation.findings) or 'No known failure is in this text.'}\n")
        write("".join(f"\n{code.name}: {code.meaning}" for code in explanation.codes) + "\n" * bool(explanation.codes))
    return 1 if explanation.findings else 0


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check the installation, and run a self-test on each device against the CPU's result."""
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
@click.option("--case", "case_path", type=click.Path(dir_okay=False, path_type=Path), help="Run this Case as written.")
@runtime_option
@click.option("--include-prompts", is_flag=True, help="Keep the messages and the replies in.")
@click.option("--minidump", is_flag=True, help="On Windows, add a dump if the run crashes. It can hold private text.")
@click.option("--rerun/--no-rerun", default=None, help="Default: run it again, but ask first if it hung the GPU.")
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
    """Run the last Case (or a self-test) again with debug capture on, and pack a zip. Nothing is uploaded."""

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


def _ask_to_repeat(risk: str) -> bool:
    warn(risk)
    if sys.stdin.isatty():
        return click.confirm("Run it again?", err=True)
    warn("It is not repeated. Pass --rerun to allow that.")
    return False
