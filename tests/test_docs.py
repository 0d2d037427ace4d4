"""Run this file to renew the reference in docs/commands.md."""

import re

import click

from tests.support import ROOT
from ui.cli import cli

PAGE, MARKER = ROOT / "docs" / "commands.md", "## Reference\n"


def reference(command=cli, name="dmlchat", parent=None):
    context = click.Context(command, parent, name, terminal_width=100)
    if isinstance(command, click.Group):
        return "".join(reference(sub, sub.name, context) for sub in command.commands.values())
    text = re.sub(r"\n  --(json|help) .*", "", command.get_help(context)).removesuffix("\n\nOptions:")
    return f"\n```\n{text}\n```\n"


def test_the_reference_is_what_help_prints():
    assert PAGE.read_text(encoding="utf-8").partition(MARKER)[2] == reference()


def test_the_manuals_links_lead_somewhere():
    for page in ROOT / "README.md", *PAGE.parent.glob("*.md"):
        for target in re.findall(r"\]\(([^):]+)\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target.partition("#")[0]).exists(), f"{page.name}: {target}"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + reference(), encoding="utf-8")
