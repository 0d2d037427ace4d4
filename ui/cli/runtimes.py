"""The `dmlchat runtimes` commands, which manage other releases of onnxruntime-genai."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from engine import runtimes
from engine.base import Reporter
from ui.cli.output import json_option, list_by_default, print_json, print_table, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.group("runtimes", invoke_without_command=True)
@json_option
@click.pass_context
def runtimes_group(context: click.Context, as_json: bool) -> None:
    """Install and use other releases of onnxruntime-genai beside the app's own."""
    list_by_default(context, list_runtimes, as_json)


@runtimes_group.command("list")
@json_option
def list_runtimes(as_json: bool) -> None:
    """List the installed releases, and those that are known to exist."""

    async def work(service: Service, _: Reporter) -> list[dict[str, Any]]:
        chosen = service.host.options.runtime or runtimes.own_runtime().name
        found = (runtimes.own_runtime(), *service.runtimes.installed())
        return [_described(runtime) | {"used_by_chat": runtime.name == chosen} for runtime in found]

    rows = with_service(work)
    available = [
        str(release)
        for package_variant in runtimes.PACKAGE_VARIANTS
        for release in runtimes.known_releases(package_variant)
    ]
    if as_json:
        print_json({"runtimes": rows, "available": available})
        return
    print_table(
        ("Runtime", "ONNX Runtime", "Where", "Chat"),
        (
            (
                row["version"],
                row["onnxruntime"] or "bundled",
                row["path"] or "the app's own",
                "uses it" * row["used_by_chat"],
            )
            for row in rows
        ),
    )
    write(f"\nReleases: {', '.join(available)}\n")


@runtimes_group.command()
@click.argument("version")
@click.option("--fetch-python", is_flag=True, help="Download Python 3.12 too, if the release needs it.")
@json_option
def add(version: str, fetch_python: bool, as_json: bool) -> None:
    """Install a release of onnxruntime-genai, with the ONNX Runtime that belongs to it.

    VERSION is a number such as 0.5.2. Write 0.5.2+ort1.20.0 to pair it with another ONNX Runtime. On Windows,
    winml-0.18.0 installs the package for Windows ML.
    """
    runtime = with_service(lambda service, report: service.add_runtime(version, report, fetch_python=fetch_python))
    packages = ", ".join(f"{name} {number}" for name, number in runtime.packages.items())
    print_json(_described(runtime)) if as_json else write(f"{runtime.name} is installed: {packages}.\n")


@runtimes_group.command()
@click.argument("version")
@json_option
def remove(version: str, as_json: bool) -> None:
    """Delete an installed release. If chat used it, chat goes back to the app's own."""
    name = with_service(lambda service, _: service.remove_runtime(version))
    print_json({"version": name}) if as_json else write(f"Removed the runtime {name}.\n")


@runtimes_group.command()
@click.argument("version")
@json_option
def use(version: str, as_json: bool) -> None:
    """Make the window, 'ask' and 'chat' use this release from now on.

    Give 'own' as VERSION to go back to the release that came with the app.
    """

    async def work(service: Service, report: Reporter) -> runtimes.Runtime:
        return await service.use_runtime((await service.add_runtime(version, report)).name)

    runtime = with_service(work)
    print_json(_described(runtime)) if as_json else write(f"Chat now uses the runtime {runtime.name}.\n")


def _described(runtime: runtimes.Runtime) -> dict[str, Any]:
    """Return the fields that --json prints for a release."""
    return {
        "version": runtime.name,
        "onnxruntime": runtime.onnxruntime,
        "packages": runtime.packages,
        "path": runtime.site and str(runtime.site.parent),
    }
