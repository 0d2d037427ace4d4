"""Store and lay out the results of the lab's matrix, which runs one Case on several runtimes, devices and options.

This module is separate from engine.lab.matrix because a report includes the results too.
"""

import contextlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from engine.base.errors import TooNewError, UserError
from engine.base.formats import JsonFormat
from engine.base.markdown import markdown_table, table_cell
from engine.case import Case, Outcome, Status, take_unknown_options

GRID_VERSION = 1
MATRIX_FILE = "last-matrix.json"


class Cell(msgspec.Struct, kw_only=True):
    """One combination of runtime, device and options in a matrix, and the result of running it."""

    runtime: str
    device: str
    options: dict[str, str] = {}  # only the options that the matrix varies, with values as the user typed them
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


_FORMAT = JsonFormat(_Saved, GRID_VERSION)


def arrange_matrix(cells: list[Cell]) -> tuple[list[str], list[str], dict[tuple[str, str], Cell]]:
    """Return the row headings, the column headings, and the cells keyed by (row, column).

    There is a row for each runtime, and a column for each combination of device and options.
    """
    places = {(cell.runtime, cell.column): cell for cell in cells}
    return [*dict.fromkeys(row for row, _ in places)], [*dict.fromkeys(column for _, column in places)], places


def matrix_as_markdown(cells: list[Cell]) -> str:
    rows, columns, places = arrange_matrix(cells)
    body = [[table_cell(row), *(table_cell(_summary(places.get((row, column)))) for column in columns)] for row in rows]
    return markdown_table(["Runtime", *map(table_cell, columns)], body) + "\n"


def _summary(cell: Cell | None) -> str:
    return cell.summary or cell.status if cell else ""


def save_grid(home: Path, case: Case, cells: list[Cell]) -> None:
    """Save a matrix, without its Outcomes, for a later report. A file from a newer DML Chat is left alone."""
    with contextlib.suppress(TooNewError):
        _FORMAT.write(home / MATRIX_FILE, _Saved(case=case, cells=[replace(cell, outcome=None) for cell in cells]))


def grid_for(home: Path, case: Case) -> list[Cell]:
    """Return the saved matrix if it ran this Case, on whichever runtimes and devices, or else an empty list."""

    def essence(case: Case) -> object:
        return Path(case.model.name).name.casefold(), case.options, case.messages, case.prompt_tokens

    saved = _read(home)
    return saved.cells if saved and essence(saved.case) == essence(case) else []


def saved_matrix_case(home: Path) -> Case | None:
    """Return the Case that the saved matrix ran, or None if there is no readable one."""
    saved = _read(home)
    return saved.case if saved else None


def _read(home: Path) -> _Saved | None:
    with contextlib.suppress(UserError, FileNotFoundError):
        return _FORMAT.read(home / MATRIX_FILE, lambda saved: take_unknown_options(saved.get("case")))
    return None
