"""The `dmlchat debug-layer` commands, which install DirectML's debug layer and show whether it is there."""

from __future__ import annotations

from pathlib import Path

import click

from engine import diagnostics
from ui.cli.output import json_option, print_json, write
from ui.cli.running import with_service


@click.group("debug-layer")
def debug_layer() -> None:
    """Install DirectML's debug layer, which says why DirectML refuses a model (Windows only)."""


@debug_layer.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether a debug layer that matches the version of DirectML is installed."""

    _print(diagnostics.debug_layer_status(), as_json)


@debug_layer.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--feed", metavar="URL", help="A NuGet v3 feed. Default: the one in your NuGet.Config.")
@json_option
def install(file: Path | None, feed: str | None, as_json: bool) -> None:
    """Install the debug layer from FILE, which is DirectML.Debug.dll or its .nupkg package.

    Without FILE, the package Microsoft.AI.DirectML is downloaded. Microsoft's licence applies to it.
    """
    _print(with_service(lambda service, report: service.install_debug_layer(file, feed, report)), as_json)


def _print(found: diagnostics.DebugLayerStatus, as_json: bool) -> None:
    if as_json:
        print_json({**vars(found), "installed": found.matches})
    else:
        write(f"{found}\n")
