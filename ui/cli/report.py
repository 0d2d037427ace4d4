"""dmlchat report"""

from pathlib import Path

import click

from ui.cli.output import json_option, print_json, write
from ui.cli.session import with_service


@click.command()
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="dmlchat-report.zip")
@json_option
def report(out: Path, as_json: bool) -> None:
    """Pack the versions, the devices, the last run's Outcome and its log into a zip. Nothing is uploaded."""
    with_service(lambda service, _: service.report(out))
    if as_json:
        print_json({"path": out.absolute()})
    else:
        write(f"Wrote {out.absolute()}\n")
