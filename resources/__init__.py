"""The data files that ship with the app: tables, templates, icons and the style sheet."""

from pathlib import Path

FOLDER = Path(__file__).parent


def read_text(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")
