"""The `dmlchat adapters` commands, which list, add and remove LoRA adapters."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import click

from engine.base import UserError
from ui.cli.output import fields_of, json_option, list_by_default, print_json, print_table, warn, write
from ui.cli.running import open_service, with_service

if TYPE_CHECKING:
    from engine.models import AdapterStore
    from engine.service import Service


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def adapters(context: click.Context, as_json: bool) -> None:
    """List, add and remove LoRA adapters."""
    list_by_default(context, list_adapters, as_json)


@adapters.command("list")
@click.option("--model", metavar="NAME|PATH", help="List only the adapters that fit this model.")
@json_option
def list_adapters(model: str | None, as_json: bool) -> None:
    """List the stored LoRA adapters."""

    async def work(service: Service, _: object) -> list[dict[str, Any]]:
        names = service.adapters.names() if model is None else await service.adapters_for(model)
        return [_document(service.adapters, name) for name in names]

    found = with_service(work)
    for problem in filter(None, (each["damage"] for each in found)):
        warn(problem)
    if as_json:
        print_json({"adapters": found})
    elif found:
        rows = (
            (a["name"], "", "damaged", "")
            if a["damaged"]
            else (a["name"], str(a["rank"]), " ".join(a["modules"]), a["base_model"] or "not stated")
            for a in found
        )
        print_table(("Name", "Rank", "Projections", "Base model"), rows)
    else:
        warn("No adapters were found. Add one with: dmlchat adapters add PATH_OR_REPO --model MODEL")


@adapters.command()
@click.argument("source", metavar="PATH_OR_REPO")
@click.option("--model", metavar="NAME|PATH", help="Refuse the adapter unless it fits this model.")
@click.option("--name", help="The name to store it under. Default: the name of the folder or repository.")
@json_option
def add(source: str, model: str | None, name: str | None, as_json: bool) -> None:
    """Add a LoRA adapter from a PEFT folder, a Hugging Face repository or an .onnx_adapter file."""
    _print(with_service(lambda service, report: service.add_adapter(source, model, report, name)), "Added", as_json)


@adapters.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove DML Chat's copy of an adapter. The files that you added it from are not touched."""
    _print(open_service().remove_adapter(name), "Removed", as_json)


def _document(store: AdapterStore, name: str) -> dict[str, Any]:
    """Return the fields that --json prints for an adapter. One whose entry cannot be read has them empty."""
    fields: dict[str, Any] = {"version": None, "source": None, "base_model": None, "rank": None, "modules": []}
    with contextlib.suppress(UserError, OSError):
        fields = fields_of(store.entry(name))
    damage = store.damage(name)
    return {"name": name, **fields, "damaged": damage is not None, "damage": damage}


def _print(name: str, verb: str, as_json: bool) -> None:
    if as_json:
        print_json({"name": name})
    else:
        write(f"{verb} {name}\n")
