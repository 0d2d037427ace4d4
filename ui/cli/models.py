"""The `dmlchat models` commands, which manage the library of models, and `dmlchat check`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from engine import models
from engine.base import format_bytes
from ui.cli.output import (
    device_option,
    format_findings,
    json_option,
    list_by_default,
    print_json,
    print_table,
    warn,
    write,
)
from ui.cli.running import open_service, with_service


@click.group("models", invoke_without_command=True)
@json_option
@click.pass_context
def models_group(context: click.Context, as_json: bool) -> None:
    """List, download, add, move and remove models."""
    list_by_default(context, list_models, as_json)


def _install_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `pull` and `add` share to a command."""
    name = click.option("--name", help="The name to store it under. Default: the name of the repository or folder.")
    precision = click.option(
        "--precision",
        type=click.Choice(get_args(models.Precision)),
        help=f"The precision of the weights, if the model has to be converted. Default: {models.DEFAULT_PRECISION}.",
    )
    return name(precision(device_option(json_option(command))))


@models_group.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the models in the library."""

    service = open_service()
    found, problems = service.library.models(), service.problems()
    for problem in problems:
        warn(problem)
    if as_json:
        print_json({"models": [_document(model) for model in found], "problems": problems})
    elif found:
        rows = ((m.name, m.entry.precision or "", format_bytes(m.size_bytes), str(m.path)) for m in found)
        print_table(("Name", "Precision", "Size", "Path"), rows)
    else:
        warn("The library is empty. Get the starter model with: dmlchat models pull")


@models_group.command()
@click.argument("repository", metavar="[REPO[/SUBFOLDER]]", default=models.STARTER)
@_install_options
def pull(repository: str, name: str | None, precision: models.Precision | None, device: str, as_json: bool) -> None:
    """Download a model from Hugging Face. Without a repository, download the small starter model.

    A checkpoint in safetensors is converted for the device.
    """
    _print_model(
        with_service(lambda service, report: service.pull(repository, device, report, name, precision)), as_json
    )


@models_group.command()
@click.argument("path", type=click.Path(path_type=Path))
@_install_options
def add(path: Path, name: str | None, precision: models.Precision | None, device: str, as_json: bool) -> None:
    """Add a GenAI model folder without copying it, or convert a Hugging Face checkpoint.

    The files in PATH are never changed.
    """
    _print_model(with_service(lambda service, report: service.add(path, device, report, name, precision)), as_json)


@models_group.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a model from the library. Only files that DML Chat downloaded or converted are deleted."""
    path = with_service(lambda service, _: service.remove(name))
    if as_json:
        print_json({"name": path.name, "path": path})
    else:
        write(f"Removed {path.name}\n")


@models_group.command()
@device_option
@click.option("--context", type=click.IntRange(min=2), help="The context length to estimate memory for. Default: 4096.")
@json_option
def catalog(device: str, context: int | None, as_json: bool) -> None:
    """List suggested models to download, and whether each fits into the device's memory right now."""

    service = open_service()
    found = models.offers(service.device(device).provider, context, budget := service.budget_bytes(device))
    if as_json:
        print_json({"catalog": found, "budget_bytes": budget})
        return
    words = {True: "fits", False: "too large", None: "unknown"}
    rows = (
        (o.name, format_bytes(o.download_bytes), format_bytes(o.needs_bytes), words[o.fits], o.licence, o.address)
        for o in found
    )
    print_table(("Name", "Download", "Memory", "", "Licence", "Repository"), rows)


@models_group.command()
@json_option
def scan(as_json: bool) -> None:
    """Find GenAI models in the caches of Hugging Face, Foundry Local and AI Toolkit.

    'dmlchat models add PATH' then adds one to the library without copying it.
    """

    found = models.discover(open_service().library)
    if as_json:
        print_json({"found": found})
    elif found:
        print_table(("Name", "From", "Path"), ((each.name, each.owner, str(each.path)) for each in found))
    else:
        warn("No further GenAI models were found in the caches of Hugging Face, Foundry Local and AI Toolkit.")


@models_group.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@json_option
def move(folder: Path, as_json: bool) -> None:
    """Move the library to FOLDER, which may be on another drive."""
    path = with_service(lambda service, report: service.move_library(folder, report))
    if as_json:
        print_json({"path": path})
    else:
        write(f"The library is now in {path}\n")


@click.command()
@click.argument("model")
@device_option
@click.option(
    "--context",
    type=click.IntRange(min=2),
    help="The context length to check. Default: 4096, or the model's limit if lower.",
)
@json_option
def check(model: str, device: str, context: int | None, as_json: bool) -> int:
    """Read MODEL's files, without loading it, and say whether it will load on the device.

    Exits with 1 for a problem or a warning. What DML Chat corrects by itself does not count.
    """
    clearance = with_service(lambda service, report: service.check(model, device, context, report))
    estimate = clearance.estimate
    if as_json:
        memory = estimate and {name: getattr(estimate, name) for name in (*estimate.__struct_fields__, "total_bytes")}
        print_json({"findings": clearance.findings, "memory": memory, "budget_bytes": clearance.budget_bytes})
    else:
        write(f"{format_findings(clearance.findings) or 'No problem was found.'}\n")
        if estimate:
            write(f"\nAt a context of {clearance.context:,} it needs about {estimate}.\n")
    return int(clearance.blocks(force=False))


def _document(model: models.Model) -> dict[str, Any]:
    """Return the fields that --json prints for a model."""
    entry = model.entry
    details = {"precision": entry.precision, "source": entry.source, "revision": entry.revision}
    return {"name": model.name, "path": model.path, "size_bytes": model.size_bytes, **details}


def _print_model(model: models.Model, as_json: bool) -> None:
    if as_json:
        print_json(_document(model))
    else:
        write(f"{model.name} is ready, in {model.path}\n")
