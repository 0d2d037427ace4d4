"""dmlchat chat and chats"""

import click

COMMANDS: list[click.Command] = []
