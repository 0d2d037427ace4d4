"""The `dmlchat serve` command."""

from __future__ import annotations

from typing import Any

import click

from ui.cli.backends import backend_option
from ui.cli.output import device_option
from ui.server.limits import DEFAULT_HOST, DEFAULT_PORT


@click.command()
@click.option(
    "--host",
    default=DEFAULT_HOST,
    show_default=True,
    help="The address to listen on. One that other computers can reach needs --api-key.",
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help=f"Default: {DEFAULT_PORT}. 0 picks a free one."
)
@click.option(
    "--api-key",
    envvar="DMLCHAT_API_KEY",
    metavar="KEY",
    help="The key that every request must have. It can also be given as DMLCHAT_API_KEY.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let a web page or an app such as app://obsidian.md use the server. Can be repeated.",
)
@click.option(
    "--allow-host",
    "host_names",
    multiple=True,
    metavar="NAME",
    help="Also answer to this name, such as host.docker.internal. Can be repeated.",
)
@click.option("--model", metavar="NAME|PATH", help="Load this model at once, and use it for requests that name none.")
@device_option
@click.option(
    "--context",
    type=click.IntRange(2),
    help="The most tokens for a prompt and its reply together. Default: as many as the memory allows.",
)
@backend_option("Default: the window's setting, which at first is auto.")
@click.option("--force", is_flag=True, help="Load the model of --model even if 'dmlchat check' warns about it.")
@click.option(
    "--idle-minutes",
    type=click.FloatRange(0, 10**6),
    help="Unload a model that was not used for this long; 0 means never. Default: the window's setting, at first 30.",
)
@click.option("--keep-prompts", is_flag=True, help="Save the latest request with its text, for 'dmlchat report'.")
@click.option("--verbose", is_flag=True, help="Print a line for each request, even if the output is not a terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON with the server's url, once it listens.")
def serve(**given: Any) -> int:
    """Offer the library's models to other programs, through the APIs of OpenAI, Anthropic and Ollama.

    It runs until Ctrl+C.
    """
    from ui.cli.serving import ServeOptions, run_server  # slow to import, and `dmlchat --help` does without it

    run_server(ServeOptions(**given))
    return 0
