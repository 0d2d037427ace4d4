"""The `dmlchat bench` command, which measures a model's speed and memory on each device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from engine import lab, providers
from engine.base import Reporter, UserError
from ui.cli.backends import backend_option
from ui.cli.output import fields_of, format_findings, json_option, print_json, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.case import Backend
    from engine.service import Service


@click.command()
@click.option("--model", metavar="NAME|PATH", help="Default: the model last chosen in the window.")
@click.option("--device", metavar="auto|cpu|gpu:N|webgpu:N", help="Default: each device in turn.")
@click.option(
    "--prompt-tokens", type=click.IntRange(1), help="The prompt's length. Default: 512, or what fits the context."
)
@click.option("--max-tokens", "output_tokens", type=click.IntRange(2), help="The reply's length. Default: 64.")
@click.option(
    "--rounds",
    type=click.IntRange(1),
    help="How often to measure. Default: 3. No new round begins after 20 s on one device.",
)
@backend_option("Default: both, side by side.")
@json_option
def bench(model: str | None, device: str | None, backend: Backend | None, as_json: bool, **given: int | None) -> int:
    """Measure the load time, the prefill and decode speeds, and memory. Print them as a Markdown table."""

    workload = lab.Workload(**{name: value for name, value in given.items() if value is not None})

    async def work(service: Service, report: Reporter) -> lab.Bench:
        name = model if model is not None else service.default_model()
        if name is None:
            raise UserError("There is no model to measure. Get one with 'dmlchat models pull', or give --model.")
        return await lab.run_bench(
            service.library, service.devices, name, device, workload, report, service.host.options.runtime, backend
        )

    measured = with_service(work)
    failures = [result for result in measured.side_by_side if result.status != "ok"]
    if as_json:
        print_json(fields_of(measured.results[0]) | fields_of(measured))
    else:
        write(f"{lab.bench_as_markdown(measured)}\n")
        for result in failures:
            warn(f"\n{result.label}: {result.error}\n{format_findings(result.findings)}".rstrip())
    # A GPU's second provider may not work, which is no failure unless it was asked for.
    counted = [each for each in measured.results if device or not each.device.id.startswith(providers.ALTERNATIVE)]
    return 0 if all(result.status == "ok" for result in counted) else 1
