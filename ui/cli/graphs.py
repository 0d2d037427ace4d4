"""dmlchat probe and compare: the lab's commands that look inside a model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from engine import inference, lab
from engine.events import Reporter
from ui.cli.output import device_option, json_option, print_json, print_table, runtime_option, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.command()
@click.argument("file", metavar="FILE.onnx", type=click.Path(path_type=Path))
@device_option
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=".", help="Default: this folder.")
@click.option("--dim", multiple=True, metavar="NAME=SIZE", help="A free dimension's size. Default: 8, or 1 if first.")
@json_option
def probe(file: Path, device: str, out: Path, dim: list[str], as_json: bool) -> int:
    """Try any ONNX file at each optimisation level, and cut out the node that fails. Exits with 1 if one does.

    A MatMul above four dimensions also gets a repaired copy of the whole model.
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
@click.option("--repair", is_flag=True, help="If fused norms are to blame, add a copy without them, and compare that.")
@json_option
def compare(model: str, device: str, runtime: str | None, repair: bool, as_json: bool) -> int:
    """Run the same tokens on a device and on the CPU, and name the first node that departs. Exits with 1 if wrong."""

    async def work(service: Service, report: Reporter) -> tuple[lab.Comparison, lab.Comparison | None]:
        chosen = runtime or service.host.options.runtime
        with service.lab_job(report) as job:
            first = await lab.compare_with_cpu(job, inference.Choice(model, device, runtime=chosen))
            if not (repair and first.repairable):
                return first, None
            copy = await service.spell_out_norms(model, device, report)
            return first, await lab.compare_with_cpu(job, inference.Choice(copy.name, device, runtime=chosen))

    result, repaired = with_service(work)
    if as_json:
        print_json(msgspec.structs.asdict(result) | {"repaired": repaired})
    else:
        lines = result.sentences()
        if repaired:
            lines += ["", f"The copy is in the library as {repaired.model}.", *repaired.sentences()]
        elif result.repairable:
            lines.append("To add that copy to the library, run this again with --repair.")
        write("\n".join(lines) + "\n")
    return 0 if result.status == "ok" else 1
