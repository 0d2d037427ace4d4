"""The `dmlchat explain`, `doctor`, `crashes` and `report` commands, which help to find out why something failed."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from engine import base, diagnostics
from engine.base import Reporter, UserError
from ui.cli.output import format_findings, json_option, print_json, print_table, runtime_option, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service

out_option = click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="dmlchat-report.zip", show_default=True
)
include_model_option = click.option(
    "--include-model",
    type=click.Choice(["whole", "graph"]),
    help="Put the model into the zip: whole, if it is small, or its graph without the weights.",
)


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def explain(file: BinaryIO, as_json: bool) -> int:
    """Name the cause of a failure from any program's log, and say what to do next.

    FILE can also be an entry from Event Viewer, a minidump, a list of pip or NuGet packages, or a report. If it is -,
    standard input is read. Exits with 1 if a known cause is found, or if the file is not understood.
    """

    reading = diagnostics.read_input(file, file.name)
    explanation = reading.completed(diagnostics.explain_log(reading.text))
    if as_json:
        print_json(explanation)
    else:
        parts = [
            format_findings(explanation.findings) or explanation.headline,
            "\n".join(_wrapped(f"{name}: {value}") for name, value in explanation.facts().items()),
            "\n".join(["What to do next:", *(_wrapped(f"- {step}") for step in explanation.next_steps)]),
        ]
        write("\n\n".join(filter(None, parts)) + "\n")
    return 1 if explanation.findings else 0


@click.command()
@click.option(
    "--python",
    type=click.Path(path_type=Path),
    metavar="EXE",
    help="Check this Python's environment instead, and run the self-tests in it.",
)
@click.option(
    "--folder",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Check this app's DLLs and deps.json instead. Nothing in it is run.",
)
@click.option(
    "--full",
    is_flag=True,
    help="Try every GPU, provider and backend, in up to five minutes, and print Markdown with nothing personal in it.",
)
@json_option
def doctor(python: Path | None, folder: Path | None, full: bool, as_json: bool) -> int:
    """Check the installation, run a built-in model on each device, and compare its result with the CPU's."""
    if sum(map(bool, (python, folder, full))) > 1:
        raise click.UsageError("Give only one of --python, --folder and --full.")
    if full:
        checked = with_service(lambda service, report: service.check_fully(report))
        print_json(checked) if as_json else write(checked.as_markdown())
        return 1 if checked.count("failed") else 0

    async def work(service: Service, report: Reporter) -> diagnostics.Checkup:
        if folder:
            return diagnostics.check_folder(folder, service.devices)
        return await (diagnostics.check_python(python, service.devices, report) if python else service.check_up(report))

    checkup = with_service(work)
    if as_json:
        print_json(checkup)
    else:
        rows = ((row.section, row.name, f"{row.value} {row.reason}".strip(), row.verdict) for row in checkup.versions)
        print_table(("Section", "Name", "Value", "Verdict"), rows)
        write("\n")
        tests = ((f"{t.device} ({t.name})", t.status.replace("failed", "FAILED"), t.result) for t in checkup.self_tests)
        print_table(("Self-test", "", ""), tests)
        write(f"\n{format_findings(checkup.findings) or 'No problem was found.'}\n")
    return 1 if checkup.findings else 0


@click.command()
@json_option
def crashes(as_json: bool) -> None:
    """List this computer's recent crashes in the runtime, and its GPU resets, from Windows' event log."""
    found = diagnostics.recent_crashes()
    if as_json:
        print_json({"crashes": found})
    elif found:
        rows = ((each.time, each.what, each.findings[0].title if each.findings else "Not known") for each in found)
        print_table(("Time (UTC)", "What", "Cause"), rows)
        causes = {each.findings[0].title: each.findings[0] for each in found if each.findings}
        write(f"\n{format_findings(causes.values())}\n")
    else:
        write(
            f"The event log has no crash in the runtime, and no GPU reset, in the last {diagnostics.CRASH_DAYS} days.\n"
        )


@click.command()
@out_option
@click.option(
    "--case",
    "case_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Report on this Case file instead of the last run. It runs without chat's safety checks.",
)
@runtime_option
@click.option(
    "--include-prompts",
    is_flag=True,
    help="Include the text of the messages and the replies, and with the model a probe's inputs.",
)
@include_model_option
@click.option(
    "--issue", is_flag=True, help="Print issue.md, the text for the runtime's bug tracker, in place of the diagnosis."
)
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
    include_model: diagnostics.ModelPart | None,
    issue: bool,
    minidump: bool,
    rerun: bool | None,
    runtime: str | None,
    as_json: bool,
) -> None:
    """Repeat the last run with the debug layers and verbose logs on, and write a zip for a bug report.

    That may be a run of chat, of the lab or of `capture`, whose program is never run again. If nothing has run yet,
    a built-in self-test runs instead. Nothing is uploaded.
    """

    from engine.case import read_case  # slow to import, and `dmlchat --help` does without it

    base.require_destination(out)  # now, and not after repeating a run that may reset the GPU
    case = read_case(case_path) if case_path else None

    async def work(service: Service, progress: Reporter) -> tuple[diagnostics.Report, dict[str, bytes]]:
        run = service.run_to_report(case)
        repeat = _may_repeat(run) if rerun is None else rerun
        gathered = await service.report(run, progress, repeat=repeat, minidump=minidump, runtime=runtime)
        return gathered, save_report(service, gathered, out, include_prompts=include_prompts, model=include_model)

    gathered, files = with_service(work)
    text = files.get(diagnostics.ISSUE_NAME, b"").decode()
    if as_json:
        print_json(
            {
                "path": out.absolute(),
                "files": list(files),
                "repeat": gathered.repeat,
                "findings": gathered.findings,
                "issue": text or None,
            }
        )
        return
    if issue and text:
        write(text)
        warn(f"Wrote {out.absolute()}, to attach to the issue. Read both before you share them.")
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


def save_report(
    service: Service,
    gathered: diagnostics.Report,
    out: Path,
    *,
    include_prompts: bool,
    model: diagnostics.ModelPart | None,
) -> dict[str, bytes]:
    """Write a report's zip, and return its files. A model that cannot be included is left out, with a note."""
    added = None
    try:
        added = model and diagnostics.model_files(
            gathered, service.library, service.devices, model, with_inputs=include_prompts
        )
    except UserError as error:
        warn(f"Note: The report is written without the model. {error}")
    files = diagnostics.render_report(gathered, include_prompts=include_prompts, model=added)
    diagnostics.write_report(files, out)
    return files


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _may_repeat(run: diagnostics.Run | None) -> bool:
    """Return whether to repeat a run. If that is risky, the user decides."""
    if not (risk := diagnostics.risk_of_repeating(run)):
        return True
    warn(risk)
    if sys.stdin.isatty():
        return click.confirm("Run it again?", err=True)
    warn("The run is not repeated. Pass --rerun to allow that.")
    return False
