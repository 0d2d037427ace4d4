"""Explain a log from any program that uses the runtime: its known causes, and what else can be read from it."""

from typing import BinaryIO

import msgspec

from engine import known_issues
from engine.base.errors import UserError
from engine.base.files import read_limited
from engine.base.log_search import as_bytes
from engine.case import Finding
from engine.diagnostics import packages
from engine.diagnostics.clues import Clues, next_steps, read_clues
from engine.diagnostics.log_codes import Code, codes_in

LOG_LIMIT_BYTES = 16 * 2**20


class Explanation(msgspec.Struct, frozen=True):
    """What a log reveals. `findings` holds only known causes, likeliest first; without one, `next_steps` has advice."""

    findings: list[Finding]
    codes: list[Code]
    clues: Clues
    next_steps: list[str]

    @property
    def headline(self) -> str:
        """The sentence to show when there are no findings."""
        if self.clues.message or self.codes:
            return "No known cause matches this text. This is what can be read from it:"
        return "No known failure was found in this text."

    def facts(self) -> dict[str, str]:
        """Return what to show after the findings, each under its heading: the clues if no cause is known, and codes."""
        return ({} if self.findings else self.clues.by_heading()) | {code.name: code.meaning for code in self.codes}


def read_log(stream: BinaryIO, name: object) -> str:
    """Read a log in any encoding. `name` is what error messages call it.

    The runtime's messages and codes are ASCII, so dropping NULs and undecodable bytes is enough to read UTF-16, any
    code page, and the mixture of them that the runtime writes.
    """
    data = read_limited(stream, LOG_LIMIT_BYTES, name)
    if data.startswith(b"PK\x03\x04"):
        raise UserError(f"{name} is a zip file, not a log. Unpack it, and give one of the logs inside.")
    return data.replace(b"\0", b"").decode("utf-8-sig", "ignore")


def check_length(text: str) -> None:
    if len(text) > LOG_LIMIT_BYTES:
        raise UserError(f"The log has more than {LOG_LIMIT_BYTES:,} characters. Paste only the part around the error.")


def explain_log(text: str) -> Explanation:
    """Match a log against the known issues, and read its codes and its error. A package list in it is used too."""
    check_length(text)
    log = as_bytes(text)
    findings = known_issues.match_log(log, packages.facts(packages.listed_in(log)), name_lines=True)
    codes, clues = codes_in(log), read_clues(log)
    return Explanation(findings, codes, clues, [] if findings else next_steps(clues, has_codes=bool(codes)))
