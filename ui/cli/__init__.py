"""The command line. Exit status: 0 fine, 1 a failure or a problem found, 2 wrong usage.

The modules here import the engine inside their commands, so that --help stays quick.
"""

import io
import os
import sys

import click

import engine
from engine.base.errors import UsageError, UserError, describe
from ui.cli import adapters, ask, bench, chats, debug_layer, devices, diagnose, graphs, lab, models, runtimes, shortcut
from ui.cli.output import print_json, warn


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(engine.__version__, prog_name="dmlchat")
def cli() -> None:
    """Chat with local language models on any DirectX 12 GPU. Without a command, the window opens."""


for _command in (
    ask.ask,
    chats.chat,
    chats.chats,
    devices.devices,
    models.models,
    models.check,
    adapters.adapters,
    diagnose.explain,
    diagnose.doctor,
    diagnose.report,
    debug_layer.debug_layer,
    lab.replay,
    runtimes.runtimes,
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
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")  # a pipe on Windows gets the ANSI code page
    try:
        # Windows' shells do not expand wildcards or %NAME%, and a prompt must not have click do it for them.
        return cli.main(arguments, "dmlchat", standalone_mode=False, windows_expand_args=False) or 0
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "dmlchat"
        message, status = f"{error.format_message()} See '{path} --help'.", 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        message, status = describe(error), 2 if isinstance(error, UsageError) else 1
    except click.Abort:
        message, status = "Interrupted. A download resumes when you run the command again.", 1
    warn(f"Error: {message}")
    if "--json" in arguments:
        print_json(ask.refusal(message) if arguments[0] in ("ask", "replay") else {"status": "error", "error": message})
    return status
