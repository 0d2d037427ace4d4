"""The `dmlchat shortcut` command, which adds the app to the system's menu or removes it."""

import click

from ui.cli.output import json_option, print_json, write


@click.command()
@click.option("--remove", is_flag=True, help="Remove the entry instead.")
@json_option
def shortcut(remove: bool, as_json: bool) -> None:
    """Add DML Chat to the Start menu, or on Linux to the applications menu."""
    from engine import menu  # it loads COM on Windows, which would slow the start of every other command

    path = menu.entry_path()
    if remove:
        path.unlink(missing_ok=True)
    else:
        menu.add_entry()
    if as_json:
        print_json({"path": path})
    else:
        write(f"{'Removed' if remove else 'Added'} {path}\n")
