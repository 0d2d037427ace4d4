"""The `dmlchat probe` and `compare` commands: the part of the lab that looks inside a model's graph."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine import inference, lab, models
from engine.base import Reporter
from ui.cli.backends import backend_option
from ui.cli.output import device_option, fields_of, json_option, print_json, print_table, runtime_option, write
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
    "--dim",
    multiple=True,
    metavar="NAME=SIZE",
    help="The size for a dynamic input dimension. Default: 8, or 1 for an input's first dimension.",
)
@json_option
def probe(file: Path, device: str, out: Path, dim: list[str], as_json: bool) -> int:
    """Run any ONNX file at each optimisation level, and save the node that fails as a model of its own.

    If that node is a MatMul with more than four dimensions, a repaired copy of the whole model is written too. Exits
    with 1 if a run fails or gives a wrong result.
    """

    sizes = lab.parse_sizes(",".join(dim))

    async def work(service: Service, report: Reporter) -> lab.Probing:
        with service.lab_job(report) as job:
            return await lab.Prober(job, service.devices.resolve(device)).run(file, out, sizes)

    result = with_service(work)
    if as_json:
        print_json(result)
    else:
        print_table(("Device", "Optimisation", "Result"), ((t.device, t.optimization, t.result) for t in result.trials))
        write("".join(f"\n{line}" for line in result.sentences()) + "\n")
    return 0 if result.status == "ok" else 1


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
