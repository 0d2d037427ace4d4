"""The commands that find a model to download: `dmlchat models catalog` and `dmlchat models search`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from engine import base, models
from engine.base import Reporter, UserError, format_bytes
from ui.cli.output import device_option, fields_of, json_option, print_json, print_table, warn, write
from ui.cli.running import open_service, with_service

if TYPE_CHECKING:
    from engine.service import Service

_FITS = {True: "fits", False: "too large", None: "unknown"}
_context_option = click.option(
    "--context", type=click.IntRange(min=2), help="The context length to estimate memory for. Default: 4096."
)


@click.command()
@device_option
@_context_option
@json_option
def catalog(device: str, context: int | None, as_json: bool) -> None:
    """List suggested models to download, and whether each fits into the device's memory right now."""
    service = open_service()
    found = models.offers(service.device(device), context, budget := service.budget_bytes(device))
    best = models.recommended(service.device(device), budget)
    if as_json:
        print_json({"catalog": found, "budget_bytes": budget, "recommended": best and best.name})
        return

    def row(offer: models.Offer) -> tuple[str, ...]:
        verdict = "slow" if offer.fits and not offer.is_fast_enough else _FITS[offer.fits]
        sizes = map(format_bytes, (offer.download_bytes, offer.needs_bytes))
        return offer.name, *sizes, verdict, ", ".join(offer.abilities), offer.licence, offer.address

    print_table(("Name", "Download", "Memory", "", "Can", "Licence", "Address"), map(row, found))
    if best:
        write(f"\nFor this device we recommend {best.name}: dmlchat models pull {best.address}\n")


@click.command()
@click.argument("text")
@device_option
@_context_option
@click.option("--limit", type=click.IntRange(1, 50), default=5, help="How many repositories to list. Default: 5.")
@json_option
def search(text: str, device: str, context: int | None, limit: int, as_json: bool) -> None:
    """Search Hugging Face for GGUF models, and say of each file whether it runs on the device and fits.

    Only the files' headers are downloaded. TEXT can also be the address of a repository's page.
    """

    async def work(service: Service, report: Reporter) -> list[dict[str, Any]]:
        layout, budget = service.device(device).layout, await base.off_loop(service.budget_bytes, device)

        def look(report: Reporter) -> list[dict[str, Any]]:
            results = []
            for hit in models.search_hub(text, limit, report):
                try:
                    files, problem = models.judge_files(hit.address, layout, context, budget, report), None
                except UserError as error:
                    files, problem = [], str(error)
                results.append(fields_of(hit) | {"files": files, "problem": problem})
            return results

        return await base.in_thread(look, report)

    results = with_service(work)
    if as_json:
        print_json({"results": results})
    elif results:
        for result in results:
            _print_repository(result["address"], result["files"], result["problem"])
        write("To download one: dmlchat models pull REPOSITORY:QUANTISATION\n")
    else:
        warn("No repository with GGUF files has such a name. Try fewer words.")


def _print_repository(address: str, files: list[models.FileVerdict], problem: str | None) -> None:
    def row(file: models.FileVerdict) -> tuple[str, ...]:
        verdict = _FITS[file.fits] if file.runs else "does not run" if file.runs is False else "not read"
        memory = format_bytes(file.needs_bytes) if file.needs_bytes else ""
        return file.quantisation or "", format_bytes(file.bytes), memory, verdict, ", ".join(file.abilities), file.name

    write(f"{address}\n")
    if files:
        print_table(("Quantisation", "Download", "Memory", "", "Can", "File"), map(row, files))
    reasons = [file.why_not for file in files if file.why_not]
    for note in filter(None, [problem, *reasons[-1:]]):
        write(f"{note}\n")
    write("\n")
