"""dmlchat debug-layer"""

from __future__ import annotations

from pathlib import Path

import click

from engine import diagnostics
from ui.cli.output import json_option, print_json, write
from ui.cli.running import with_service


@click.group("debug-layer")
def debug_layer() -> None:
    """Install DirectML's debug layer, which says why it refuses a model (Windows)."""


@debug_layer.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the layer that matches DirectML is installed."""

    _print(diagnostics.debug_layer_status(), as_json)


@debug_layer.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--feed", metavar="URL", help="A NuGet v3 feed. Default: the one in your NuGet.Config.")
@json_option
def install(file: Path | None, feed: str | None, as_json: bool) -> None:
    """Take it from FILE (the DLL or its .nupkg), or download Microsoft.AI.DirectML, under Microsoft's licence."""
    _print(with_service(lambda service, report: service.install_debug_layer(file, feed, report)), as_json)


def _print(found: diagnostics.DebugLayerStatus, as_json: bool) -> None:
    if as_json:
        print_json({**vars(found), "installed": found.matches})
    else:
        write(f"{found}\n")
