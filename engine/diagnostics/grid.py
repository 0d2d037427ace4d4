"""The results of a matrix, as the lab shows them and a report carries them."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from engine.base.errors import UserError
from engine.base.files import read_json, write_json
from engine.base.markdown import table_cell
from engine.case import Case, Outcome, Status

GRID_VERSION = 1


class Cell(msgspec.Struct, kw_only=True):
    runtime: str
    device: str
    options: dict[str, str] = {}  # those that vary, as the user spelled their values
    status: Status | Literal["waiting", "running", "skipped"] = "waiting"
    summary: str = ""
    outcome: Outcome | None = None

    @property
    def column(self) -> str:
        return ", ".join([self.device, *(f"{name}={value}" for name, value in self.options.items())])


class _Saved(msgspec.Struct, kw_only=True):
    version: int = GRID_VERSION
    case: Case
    cells: list[Cell]


def arrange(cells: list[Cell]) -> tuple[list[str], list[str], dict[tuple[str, str], Cell]]:
    """A row for each runtime, and a column for each device and choice of options."""
    places = {(cell.runtime, cell.column): cell for cell in cells}
    return [*dict.fromkeys(row for row, _ in places)], [*dict.fromkeys(column for _, column in places)], places


def matrix_as_markdown(cells: list[Cell]) -> str:
    rows, columns, places = arrange(cells)
    lines = [["Runtime", *map(table_cell, columns)], ["---"] * (len(columns) + 1)]
    for row in rows:
        found = (places.get((row, column)) for column in columns)
        lines.append([table_cell(row), *(table_cell(cell.summary or cell.status if cell else "") for cell in found)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def save_grid(home: Path, case: Case, cells: list[Cell]) -> None:
    write_json(home / "last-matrix.json", _Saved(case=case, cells=[replace(cell, outcome=None) for cell in cells]))


def grid_for(home: Path, case: Case) -> list[Cell]:
    """The last matrix, if it was of this Case on whatever runtime and device."""
    try:
        saved = read_json(home / "last-matrix.json", _Saved, version=GRID_VERSION)
    except (UserError, FileNotFoundError):
        return []

    def essence(case: Case) -> object:
        return Path(case.model.name).name.casefold(), case.options, case.messages, case.prompt_tokens

    return saved.cells if essence(saved.case) == essence(case) else []
