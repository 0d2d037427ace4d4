"""dmlchat models"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from engine.models.names import DEFAULT_PRECISION, STARTER, Precision
from ui.cli.output import device_option, json_option, print_json, print_table, warn, write
from ui.cli.session import with_service

if TYPE_CHECKING:
    from engine.models.library import Model


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def models(context: click.Context, as_json: bool) -> None:
    """List, fetch, add and remove models."""
    if context.invoked_subcommand is None:
        context.invoke(list_models, as_json=as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


def _install_options(command: Callable[..., None]) -> Callable[..., None]:
    name = click.option("--name", help="Its name in the library. Default: the repository's or the folder's.")
    precision = click.option(
        "--precision",
        type=click.Choice(get_args(Precision)),
        help=f"Of the weights, where they are converted. Default: {DEFAULT_PRECISION}.",
    )
    return name(precision(device_option(json_option(command))))


@models.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the models in the library."""
    from engine import paths
    from engine.models.library import Library
    from engine.units import format_bytes

    found, problems = Library(paths.models()).scan()
    for problem in problems:
        warn(problem)
    if as_json:
        print_json({"models": [_document(model) for model in found], "problems": problems})
    elif found:
        rows = ((m.name, m.entry.precision or "", format_bytes(m.size_bytes), str(m.path)) for m in found)
        print_table(("Name", "Precision", "Size", "Path"), rows)
    else:
        warn("The library is empty. Get the starter with: dmlchat models pull")


@models.command()
@click.argument("repository", metavar="[REPO[/SUBFOLDER]]", default=STARTER)
@_install_options
def pull(repository: str, name: str | None, precision: Precision | None, device: str, as_json: bool) -> None:
    """Fetch a model from Hugging Face, by default the starter. A checkpoint is converted for the device."""
    _print_model(
        with_service(lambda service, report: service.pull(repository, device, report, name, precision)), as_json
    )


@models.command()
@click.argument("path", type=click.Path(path_type=Path))
@_install_options
def add(path: Path, name: str | None, precision: Precision | None, device: str, as_json: bool) -> None:
    """Add a GenAI model folder where it is, or convert a Hugging Face checkpoint. PATH is never changed."""
    _print_model(with_service(lambda service, report: service.add(path, device, report, name, precision)), as_json)


@models.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a model from the library. A folder of your own stays where it is."""
    path = with_service(lambda service, _: service.remove(name))
    if as_json:
        print_json({"name": path.name, "path": path})
    else:
        write(f"Removed {path.name}\n")


def _document(model: "Model") -> dict[str, Any]:
    entry = model.entry
    details = {"precision": entry.precision, "source": entry.source, "revision": entry.revision}
    return {"name": model.name, "path": model.path, "size_bytes": model.size_bytes, **details}


def _print_model(model: "Model", as_json: bool) -> None:
    if as_json:
        print_json(_document(model))
    else:
        write(f"{model.name} is ready, in {model.path}\n")
