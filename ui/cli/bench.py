"""dmlchat bench"""

import click

COMMANDS: list[click.Command] = []
