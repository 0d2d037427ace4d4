"""The `dmlchat models allow-code` command, which is the only way to let a model run its own code from a terminal."""

import sys

import click

from engine import models
from engine.base import UserError
from ui.cli.output import device_option, json_option, print_json, warn, write
from ui.cli.running import open_service


@click.command("allow-code")
@click.argument("model")
@device_option
@click.option("--yes", is_flag=True, help="Agree without being asked.")
@click.option("--withdraw", is_flag=True, help="Take back the consent that you gave.")
@json_option
def allow_code(model: str, device: str, yes: bool, withdraw: bool, as_json: bool) -> None:
    """Let MODEL load the native library that comes with it.

    Such code can do anything that you can on this computer, so allow it only if you trust the model's publisher. Your
    consent ends when the library or genai_config.json changes, or when the model moves.
    """
    service = open_service()
    found = service.library.find(model)
    path = found.path_for(service.device(device).layout)
    libraries = {}
    if withdraw:
        had_consent = models.withdraw_consent(path)
        said = f"{found.name} may not run its code any more." if had_consent else f"{found.name} had no consent."
    elif code := models.native_code(models.open_folder(path)):
        warn(code.question)
        if not yes and not sys.stdin.isatty():
            raise UserError("Nothing was allowed. To agree, run this in a terminal, or add --yes.")
        if not yes and not click.confirm("Allow it?", err=True):
            raise UserError("Nothing was allowed.")
        models.allow_code(code)
        libraries, said = code.libraries, f"{found.name} may run this code. To take that back, add --withdraw."
    else:
        said = f"{found.name} has no code of its own, so there is nothing to allow."
    if as_json:
        print_json({"name": found.name, "allowed": bool(libraries), "libraries": libraries})
    else:
        write(f"{said}\n")
