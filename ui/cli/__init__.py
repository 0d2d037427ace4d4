"""The command line. It exits with 0 for success, 1 for a failure or a problem found, and 2 for wrong usage.

The command modules import the engine's packages whole, and write `lab.Shrinker` instead of importing `Shrinker`. Those
packages load a name only when it is first used, which keeps `--help` quick.
"""

import errno
import io
import os
import sys

import click

import engine
from engine import base, inference
from engine.base import UsageError, UserError, describe
from ui.cli import (
    adapters,
    ask,
    bench,
    capture,
    chat,
    chats,
    collections,
    debug_layer,
    devices,
    diagnose,
    graphs,
    lab,
    models,
    runtimes,
    serve,
    shortcut,
    tools,
)
from ui.cli.output import OutputError, print_json, warn, write


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(engine.__version__, prog_name="dmlchat")
def cli() -> None:
    """Chat with local language models on any DirectX 12 GPU. Without a command, the window opens."""
    base.start_app_log()


for _command in (
    ask.ask,
    chat.chat,
    chats.chats_group,
    collections.collections_group,
    tools.tools_group,
    serve.serve,
    devices.devices,
    models.models_group,
    models.check,
    adapters.adapters,
    diagnose.explain,
    diagnose.doctor,
    diagnose.report,
    capture.capture,
    diagnose.crashes,
    debug_layer.debug_layer,
    lab.replay,
    runtimes.runtimes_group,
    lab.matrix,
    lab.bisect,
    lab.shrink,
    graphs.probe,
    graphs.compare,
    bench.bench,
    shortcut.shortcut,
):
    cli.add_command(_command)


def run_command(arguments: list[str]) -> int:
    """Run one command and return its exit status. Any error that the user can put right is printed, not raised."""
    _prepare_streams()
    try:
        return _run(arguments)
    except OutputError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # a reader that has gone, as `head` does, is no news
            warn(f"Error: The output could not be written ({error.strerror}). Send it to a disk that has room.")
        return 1


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        stream = getattr(sys, name)
        if stream is None:  # it was closed, so the next file that we open would get its number, and our output
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8", errors="replace"))  # noqa: PTH123, SIM115
        elif mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")  # Windows would use the ANSI code page for a pipe


def _run(arguments: list[str]) -> int:
    try:
        # On Windows, click expands wildcards and %NAME% in the arguments by default, which would alter a prompt.
        return cli.main(arguments, "dmlchat", standalone_mode=False, windows_expand_args=False) or 0
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "dmlchat"
        message, status = f"{error.format_message()} See '{path} --help'.", 2
    except OutputError:
        raise
    except (UserError, OSError) as error:
        write("")  # this fails in turn if the cause was text that click could not print, such as --help
        message, status = describe(error), 2 if isinstance(error, UsageError) else 1
    except click.Abort:
        message, status = "Interrupted.", 1
    except Exception as error:
        base.log_bug(error)
        raise
    warn(f"Error: {message}")
    arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments  # the rest is a program's
    if "--json" in arguments and arguments[0] in ("ask", "chat"):  # these and replay print even an error as an Outcome
        print_json(ask.refusal(message), one_line=arguments[0] == "chat")
    elif "--json" in arguments and arguments[0] == "replay":
        print_json(inference.refused_outcome(message))
    elif "--json" in arguments:
        print_json({"status": "error", "error": message}, one_line=arguments[0] == "serve")
    return status
