"""The `dmlchat replay`, `matrix`, `bisect` and `shrink` commands: the part of the lab that reruns a Case."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from engine import diagnostics, lab
from engine.base import Reporter
from ui.cli.ask import print_outcome
from ui.cli.backends import backend_option
from ui.cli.output import fields_of, json_option, option_group, print_json, print_table, runtime_option, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.case import Case
    from engine.service import Service

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

NEXT_REPORT = "'dmlchat report --issue' writes this up for the runtime's makers."

_device_option = click.option(
    "--device",
    metavar="auto|cpu|gpu:N|webgpu:N",
    help="Default: the Case's device if this computer has it, or else auto.",
)


def _case_options(*, needs_file: bool = True) -> Callable[[F], F]:
    """Return the CASE_OR_REPORT argument, and the options that all four commands share."""
    return option_group(
        click.argument(
            "file",
            metavar="CASE_OR_REPORT" if needs_file else "[CASE_OR_REPORT]",
            required=needs_file,
            type=click.Path(path_type=Path),
        ),
        click.option("--model", metavar="NAME|PATH", help="Default: the model in the library that matches the Case."),
        click.option("--fetch", is_flag=True, help="Download the model from Hugging Face if it is not in the library."),
        click.option(
            "--repeat",
            type=click.IntRange(1, 1000),
            default=1,
            metavar="N",
            help="Try each run this many times, to catch a flaky failure.",
        ),
        json_option,
    )


def _with_case(
    work: Callable[[lab.Job, lab.Subject, Case], Awaitable[T]], file: Path, fetch: bool, **chosen: Any
) -> tuple[T, list[str]]:
    """Open a Case or a report, find its model and device on this computer, and run `work` on it.

    Return what `work` returned, and a notice for each way in which the Case that ran differs from the one in the file.
    `chosen` holds the model, device, runtime or backend that the user wants instead of the Case's own.
    """

    subject = lab.open_subject(file)

    async def run(service: Service, report: Reporter) -> tuple[T, list[str]]:
        with service.lab_job(report) as job:
            if obstacle := lab.why_not_here(job, subject.expected):
                warn(obstacle)
            try:
                case, notices = await lab.locate_case(job, subject, lab.Choices(**chosen))
            except lab.ModelNotHereError as error:
                if not error.source or not (fetch or _agrees(f"The model is not here. Download {error.source}?")):
                    raise
                await service.pull(error.source, chosen.get("device") or "auto", report, precision=error.precision)
                case, notices = await lab.locate_case(job, subject, lab.Choices(**chosen))
            for notice in notices:
                warn(f"Note: {notice}")
            return await work(job, subject, case), notices

    return with_service(run)


def _agrees(question: str) -> bool:
    return sys.stdin.isatty() and click.confirm(question, err=True)


@click.command()
@_device_option
@runtime_option
@backend_option("Default: the Case's, or genai with --runtime.")
@_case_options()
def replay(file: Path, fetch: bool, repeat: int, as_json: bool, **chosen: str | None) -> int:
    """Run a Case file or a report again, exactly as written and without chat's safety checks.

    The release of the runtime that it names is installed if it is missing. For a report, say whether its failure was
    reproduced, and how this computer differs. Exits with 1 if the run fails.
    """

    async def work(job: lab.Job, subject: lab.Subject, case: Case) -> tuple[lab.Replay, list[lab.Difference]]:
        result = await lab.replay_case(job, case, subject.expected, repeat)
        rows = await lab.differences(job, subject.report.versions, case, result.outcome) if subject.report else []
        return result, rows

    (result, rows), notices = _with_case(work, file, fetch, **chosen)
    outcome, differing = result.outcome, [row for row in rows if row.differs]
    if as_json:
        added = {"notices": notices + outcome.notices, "verdict": result.verdict, "runs": result.tally}
        print_json(fields_of(outcome) | added | {"differences": differing})
    else:
        write(f"{result}.\n" + (f"{outcome.text}\n" if outcome.text else ""))
        print_outcome(outcome)
        if cells := [(row.name, row.theirs or "-", row.ours or "-") for row in differing if row.matters]:
            print_table(("What differs", "In the report", "Here"), cells)
        if others := len(differing) - len(cells):
            write(f"{others} other rows differ too, which --json lists.\n")
        write(f"{NEXT_REPORT}\n" if outcome.status != "ok" and result.verdict != "cannot be tested here" else "")
    return 0 if outcome.status == "ok" else 1


@click.command()
@click.option(
    "--runtimes",
    default="",
    metavar="A,B",
    help="The releases to try. Missing ones are installed. Default: the Case's.",
)
@click.option("--devices", default="", metavar="X,Y", help="The devices to try. Default: the Case's.")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    help="An option and the values to try for it, such as optimization=none,all or share_buffer=on,off or "
    "backend=direct,genai or adapter=none,NAME or top_k=1,50. Can be repeated.",
)
@_case_options()
def matrix(
    file: Path, fetch: bool, repeat: int, as_json: bool, model: str | None, runtimes: str, devices: str, vary: list[str]
) -> int:
    """Run a Case on every combination of runtimes, devices and options, and print a Markdown table.

    Exits with 1 unless every combination succeeds.
    """

    variations, changes = dict(map(lab.parse_variation, vary)), list[str]()

    async def work(job: lab.Job, _: lab.Subject, case: Case) -> list[diagnostics.Cell]:
        case, notice = lab.for_runtimes(case, lab.split_list(runtimes), variations)
        if notice:
            warn(f"Note: {notice}")
            changes.append(notice)
        cells = lab.plan_cells(job, case, lab.split_list(runtimes), lab.split_list(devices), variations)
        await lab.run_matrix(job, case, cells, repeat)
        return cells

    cells, notices = _with_case(work, file, fetch, model=model, device=next(iter(lab.split_list(devices)), None))
    table = diagnostics.matrix_as_markdown(cells)
    print_json({"cells": cells, "markdown": table, "notices": notices + changes}) if as_json else write(table)
    return 0 if all(cell.status == "ok" for cell in cells) else 1


@click.command()
@click.option(
    "--from", "first", required=True, metavar="VERSION", help="The release at one end of the range, older or newer."
)
@click.option("--to", "last", required=True, metavar="VERSION", help="The release at the other end.")
@click.option("--scan", is_flag=True, help="Test every release. This also happens if both ends give the same result.")
@click.option(
    "--script",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.py",
    help="Bisect your own script in place of a Case. Its exit status decides: 0 is good, and 125 skips a release.",
)
@click.option("--package", metavar="NAME", help="With --script: the package whose releases are tried.")
@click.option(
    "--python",
    type=click.Path(path_type=Path),
    metavar="EXE",
    help="With --script: the Python that runs it, and supplies its other imports. Default: the app's own.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="With --script: how long a run may take before it counts as hung.",
)
@_device_option
@_case_options(needs_file=False)
def bisect(
    file: Path | None,
    fetch: bool,
    repeat: int,
    as_json: bool,
    first: str,
    last: str,
    scan: bool,
    script: Path | None,
    package: str | None,
    python: Path | None,
    timeout: float,
    **chosen: str | None,
) -> int:
    """Find the release that broke or fixed a Case, an ONNX file or your own script. Each release to test is installed.

    The releases are those of GenAI for a chat Case, and those of ONNX Runtime for an ONNX file.
    """
    if bool(file) == bool(script) or bool(script) != bool(package) or (python and not script):
        raise click.UsageError("Give either a Case, a report or an ONNX file, or else --script and --package.")

    def on_result(release: str, status: str, words: str) -> None:
        warn(f"{release}: {f'skipped. {words[:300]}' if status == 'skipped' else words}")

    async def of_script(service: Service, report: Reporter) -> lab.Bisection:
        assert script and package
        with service.lab_job(report) as job:
            bisector = lab.ScriptBisector(
                job, script, package, python=python, times=repeat, timeout_s=timeout, on_result=on_result
            )
            return await bisector.run(first, last, scan=scan)

    async def of_case(job: lab.Job, _: lab.Subject, case: Case) -> lab.Bisection:
        return await lab.Bisector(job, case, repeat, on_result).run(first, last, scan=scan)

    result, notices = _with_case(of_case, file, fetch, **chosen) if file else (with_service(of_script), [])
    if as_json:
        result.notices[:0] = notices
        print_json(result)
        return 0
    rows = ((each.span, each.result, ", ".join(each.tested)) for each in result.ranges)
    print_table(("Releases", "Result", "Tested"), rows)
    has_failure = any(each.status != "ok" for each in result.ranges)
    write("".join(f"\n{line}" for line in [*result.sentences(), *[NEXT_REPORT] * has_failure]) + "\n")
    return 0


@click.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="smallest-case.json", show_default=True)
@_device_option
@runtime_option
@_case_options()
def shrink(file: Path, fetch: bool, repeat: int, as_json: bool, out: Path, **chosen: str | None) -> None:
    """Reduce a failing Case to the smallest one that still fails in the same way.

    If it fails on GenAI, a stand-alone script that reproduces the failure is written beside it. The script is
    repro.py, or repro-2.py and so on if that name is taken.
    """

    async def work(job: lab.Job, _: lab.Subject, case: Case) -> lab.Shrunk:
        return await lab.Shrinker(job, repeat).run(case, out)

    shrunk, notices = _with_case(work, file, fetch, **chosen)
    if as_json:
        print_json(
            {
                "path": out.absolute(),
                "repro": shrunk.script,
                "case": shrunk.case,
                "size": lab.size_of(shrunk.case),
                "options_that_matter": shrunk.options_that_matter,
                "notices": notices + shrunk.notices,
            }
        )
    else:
        written = " and ".join(str(path) for path in (out.absolute(), shrunk.script) if path)
        write("\n".join([*shrunk.sentences(), f"Wrote {written}. {NEXT_REPORT}\n"]))
