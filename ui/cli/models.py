"""The `dmlchat models` commands, which manage the library of models, and `dmlchat check`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from engine import base, models
from engine.base import Reporter, format_bytes
from ui.cli.consent import allow_code
from ui.cli.finding import catalog, search
from ui.cli.output import (
    device_option,
    format_findings,
    json_option,
    list_by_default,
    option_group,
    print_json,
    print_table,
    warn,
    write,
)
from ui.cli.running import open_service, with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.group("models", invoke_without_command=True)
@json_option
@click.pass_context
def models_group(context: click.Context, as_json: bool) -> None:
    """List, find, download, add, repair, move and remove models."""
    list_by_default(context, list_models, as_json)


_install_options = option_group(
    click.option("--name", help="The name to store it under. Default: the name of the repository, folder or file."),
    click.option(
        "--precision",
        type=click.Choice(get_args(models.Precision)),
        help=f"The precision of the weights, if they are not quantised yet. Default: {models.DEFAULT_PRECISION} for a "
        "checkpoint, and for a GGUF file its own.",
    ),
    device_option,
    json_option,
)


@models_group.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the models in the library with the disk space that each takes, and any unfinished downloads."""

    service = open_service()
    service.sweep()
    (found, unfinished), problems = models.inventory(service.library), service.problems()
    for problem in problems:
        warn(problem)
    if as_json:
        print_json({"models": [*map(_document, found)], "unfinished": unfinished, "problems": problems})
        return
    if found:
        print_table(("Name", "Precision", "Can", "On disk", "State", "Path"), map(_row, found))
    elif not service.library.place.problem:
        warn("The library is empty. Get the starter model with: dmlchat models pull")
    for each in found:
        if each.damage and each.model and not each.model.entry_problem:
            warn(f'{each.name} is damaged. {each.damage[0]} Try: dmlchat models repair "{each.name}"')
    for download in unfinished:
        write(
            f"{download.address} is downloaded in part: {format_bytes(download.disk_bytes)} of "
            f"{format_bytes(download.total_bytes)}. 'models pull' with that address resumes it, and 'models remove' "
            "discards it.\n"
        )


@models_group.command()
@click.argument("repository", metavar="[REPO[/SUBFOLDER|/FILE.gguf|:QUANT]]", default=models.STARTER)
@_install_options
def pull(repository: str, name: str | None, precision: models.Precision | None, device: str, as_json: bool) -> None:
    """Download a model from Hugging Face. Without a repository, download the small starter model.

    A GGUF file or a checkpoint in safetensors is converted for the device. QUANT is a quantisation, such as Q4_K_M.
    """
    _print_model(
        with_service(lambda service, report: service.pull(repository, device, report, name, precision)), as_json
    )


@models_group.command()
@click.argument("path", type=click.Path(path_type=Path))
@_install_options
def add(path: Path, name: str | None, precision: models.Precision | None, device: str, as_json: bool) -> None:
    """Add a GenAI model folder without copying it, or convert a GGUF file or a Hugging Face checkpoint.

    The files in PATH are never changed.
    """
    _print_model(with_service(lambda service, report: service.add(path, device, report, name, precision)), as_json)


@models_group.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a model from the library. Only files that DML Chat downloaded or converted are deleted.

    NAME can also be the address of an unfinished download, which is then discarded.
    """

    async def work(service: Service, _: Reporter) -> tuple[str, Path]:
        staging = service.library.staging
        downloads = [each for each in staging.unfinished() if each.address.casefold() == name.casefold()]
        for download in downloads:
            staging.discard(download)
        if downloads:
            return name, downloads[0].path
        path = await service.remove(name)
        return path.name, path

    removed, path = with_service(work)
    if as_json:
        print_json({"name": removed, "path": path})
    else:
        write(f"Removed {removed}\n")


@models_group.command()
@click.argument("name")
@device_option
@json_option
def repair(name: str, device: str, as_json: bool) -> None:
    """Mend a damaged model: download its missing or damaged files again, and convert it again."""

    async def work(service: Service, report: Reporter) -> models.Model:
        layout = service.device(device).layout
        return await base.in_thread(lambda r: models.repair_model(service.library, name, layout, r), report)

    _print_model(with_service(work), as_json)


@models_group.command()
@click.argument("name")
@json_option
def free(name: str, as_json: bool) -> None:
    """Delete the checkpoint that was downloaded for a model, and keep its conversions.

    Only a conversion for another kind of device needs the checkpoint. 'dmlchat models repair' downloads it again.
    """
    model, freed_bytes = with_service(
        lambda service, report: base.in_thread(lambda r: models.free_checkpoint(service.library, name, r), report)
    )
    if as_json:
        print_json({"name": model.name, "freed_bytes": freed_bytes})
    else:
        write(f"The checkpoint of {model.name} is deleted, which freed {format_bytes(freed_bytes)}.\n")


for command in allow_code, catalog, search:
    models_group.add_command(command)


@models_group.command()
@json_option
def scan(as_json: bool) -> None:
    """Find the models of LM Studio, Ollama, Hugging Face, Foundry Local, AI Toolkit and AI Dev Gallery.

    'dmlchat models add PATH' then adds one to the library. Its files are never changed.
    """

    found = models.discover(open_service().library)
    if as_json:
        print_json({"found": found})
    elif found:
        print_table(("Name", "From", "Path"), ((each.name, each.owner, str(each.path)) for each in found))
    else:
        warn("No further models were found in other programs' caches.")


@models_group.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--no-copy", is_flag=True, help="Use FOLDER as it is, such as a library whose drive has another letter.")
@json_option
def move(folder: Path, no_copy: bool, as_json: bool) -> None:
    """Move the library to FOLDER, which may be on another drive."""
    if no_copy:
        service = open_service()
        path = models.use_library_at(service.library, service.settings, folder)
    else:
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
    help="The context length to check. Default: the one that chat would use.",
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


def _document(condition: models.Condition) -> dict[str, Any]:
    """Return the fields that --json prints for a model."""
    model = condition.model
    return {
        "name": condition.name,
        "path": model.path if model else condition.home,
        "size_bytes": model.size_bytes if model else condition.disk_bytes,
        **{name: model and getattr(model.entry, name) for name in ("precision", "quantisation", "source", "revision")},
        "abilities": condition.abilities,
        "disk_bytes": condition.disk_bytes,
        "checkpoint_bytes": condition.checkpoint_bytes,
        "damaged": bool(condition.damage),
        "damage": condition.damage,
    }


def _row(condition: models.Condition) -> tuple[str, ...]:
    model, state = condition.model, "damaged" if condition.damage else "ready"
    precision, path = (
        (model.entry.precision or model.entry.quantisation or "", model.path) if model else ("", condition.home)
    )
    return (
        condition.name,
        precision,
        ", ".join(condition.abilities),
        format_bytes(condition.disk_bytes),
        state,
        str(path),
    )


def _print_model(model: models.Model, as_json: bool) -> None:
    condition = models.condition_of(model)
    if as_json:
        print_json(_document(condition))
    elif condition.damage:
        write(f"{model.name} is in the library, but it is damaged. {condition.damage[0]}\n")
    else:
        write(f"{model.name} is ready, in {model.path}\n")
