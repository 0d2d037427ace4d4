"""The `dmlchat probe` and `compare` commands: the part of the lab that looks inside a model's graph."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine import base, graphs, inference, lab, models
from engine.base import Reporter
from ui.cli.backends import backend_option
from ui.cli.lab import NEXT_REPORT
from ui.cli.output import (
    device_option,
    fields_of,
    format_findings,
    json_option,
    print_json,
    print_table,
    runtime_option,
    write,
)
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.case import Backend
    from engine.service import Service


@click.command()
@click.argument("file", metavar="FILE.onnx", type=click.Path(path_type=Path))
@device_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where to write the files. Default: the current folder.",
)
@click.option(
    "--inputs",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.npz",
    help="Real inputs, saved with numpy.savez. Default: made-up ones.",
)
@click.option("--shape", multiple=True, metavar="NAME=1x576", help="The shape of one input. Can be repeated.")
@click.option(
    "--dim",
    multiple=True,
    metavar="NAME=SIZE",
    help="The size of a named dimension. Default: the first sizes that the CPU accepts.",
)
@click.option(
    "--tolerance",
    default="25%",
    show_default=True,
    metavar="SHARE",
    help="How far a result may be from the CPU's, relative to its size, such as 0.01 or 1%.",
)
@click.option(
    "--runtime",
    metavar="VERSION",
    help="The release of ONNX Runtime to use, such as 1.20.1. It is installed if it is missing.",
)
@click.option("--capture", is_flag=True, help="Repeat the run with the debug layers on, and show what they say.")
@click.option(
    "--save-case",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the Case, for replay, matrix and bisect.",
)
@json_option
def probe(
    file: Path,
    device: str,
    out: Path,
    inputs: Path | None,
    shape: list[str],
    dim: list[str],
    tolerance: str,
    runtime: str | None,
    capture: bool,
    save_case: Path | None,
    as_json: bool,
) -> int:
    """Run any ONNX file at each optimisation level, and save the node that fails as a model of its own.

    If that node is a MatMul with more than four dimensions, a repaired copy of the whole model is written too. The next
    'dmlchat report' is of this run. Exits with 1 if a run fails or gives a wrong result, or if the CPU rejects the
    inputs.
    """
    from engine.case import BareGraph  # slow to import, and `dmlchat --help` does without it

    sizes, real = graphs.parse_sizes(",".join(dim)), str(inputs.absolute()) if inputs else None
    setup = BareGraph(graphs.parse_shapes(shape), real, tolerance=graphs.parse_tolerance(tolerance))

    async def work(service: Service, report: Reporter) -> lab.Probing:
        with service.lab_job(report) as job:
            prober = lab.Prober(job, lab.graph_case(file, device, runtime, setup))
            result = await prober.run(out, sizes, capture=capture)
        if save_case:
            base.save_json(save_case, prober.case)
        return result

    result = with_service(work)
    if as_json:
        print_json(result)
    else:
        _print_probing(result)
    return 0 if result.status == "ok" else 1


def _print_probing(result: lab.Probing) -> None:
    if result.trials:
        print_table(("Device", "Optimisation", "Result"), ((t.device, t.optimization, t.result) for t in result.trials))
    if rows := result.growing_errors():
        write("\n")
        print_table(("Where the error grows", "Operator", "Off by"), rows)
    parts = [
        "\n".join(result.sentences()),
        format_findings(result.findings[:1]),
        "\n".join(f"{layer.name}: {layer.state}" for layer in result.layers if layer.state != "not used"),
        "\n".join(
            str(line) for line in result.log if line.severity in ("warning", "error") and line.source != "python"
        ),
        NEXT_REPORT if result.status not in ("ok", "invalid-input") else "",
    ]
    write("".join(f"\n{part}\n" for part in parts if part))


@click.command()
@click.argument("model")
@device_option
@runtime_option
@backend_option("Default: genai, if that can run the model.")
@click.option(
    "--repair",
    is_flag=True,
    help="If fused fp16 norms are the cause, add a copy of the model that computes them in fp32, and compare it too.",
)
@json_option
def compare(model: str, device: str, runtime: str | None, backend: Backend | None, repair: bool, as_json: bool) -> int:
    """Run the same tokens through MODEL on a device and on the CPU, to see whether the results agree.

    If they do not, name the first node whose output differs. Exits with 1 unless they agree.
    """

    async def work(service: Service, report: Reporter) -> tuple[lab.Comparison, lab.Comparison | None]:
        usual: Backend = "direct" if models.is_direct_only(service.library.find(model).path) else "genai"
        chosen = inference.Choice(
            model, device, runtime=runtime or service.host.options.runtime, backend=backend or usual
        )
        with service.lab_job(report) as job:
            first = await lab.compare_with_cpu(job, chosen)
            if not (repair and first.repairable):
                return first, None
            copy = await service.spell_out_norms(model, device, report)
            return first, await lab.compare_with_cpu(job, dataclasses.replace(chosen, model=copy.name))

    result, repaired = with_service(work)
    if as_json:
        print_json(fields_of(result) | {"repaired": repaired})
    else:
        lines = result.sentences()
        if repaired:
            lines += ["", f"The copy is in the library as {repaired.model}.", *repaired.sentences()]
        elif result.repairable:
            lines.append("To add that copy to the library, run this again with --repair.")
        write("\n".join(lines) + "\n")
    return 0 if result.status == "ok" else 1
