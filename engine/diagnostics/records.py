"""The records that the last run and reports store besides a Case and its Outcomes. This module is quick to import."""

from typing import Literal

import msgspec

VersionVerdict = Literal["fine", "known bad", "unknown"]


class Row(msgspec.Struct, frozen=True):
    """One line of the version matrix. If the verdict is bad, `reason` says why and `finding` names the known issue."""

    section: str
    name: str
    value: str
    verdict: VersionVerdict
    reason: str = ""
    finding: str | None = None


class Program(msgspec.Struct, frozen=True):
    """Says that a run was of someone's own program. It is only ever shown: nothing runs `command` again."""

    command: str
    is_python: bool
    uses_genai: bool
    versions: list[Row]
    packages: dict[str, str] = {}  # all that its Python has
    handled: list[str] = []  # the first-chance exceptions that it survived
    script: str | None = None  # repeats the failure without the program
