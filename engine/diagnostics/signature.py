"""Decide whether two failures are the same, although addresses, paths, numbers and wording differ between runs."""

import re
from dataclasses import dataclass, field
from typing import Literal

from engine.case import WRONG_STAGE, Outcome
from engine.diagnostics.explain import explain_log

Verdict = Literal["reproduced", "different failure", "not reproduced", "succeeded", "failed", "cannot be tested here"]

# These two strip what varies from an error message. The first removes the exception's class, quotations and redaction's
# placeholders. The second keeps only plain words, and so drops anything with a path or a digit in it.
_INCIDENTAL = re.compile(r"^\w{1,80}+: |'[^']{0,200}+'|\"[^\"]{0,200}+\"|\[[^\]]{0,40}+\]")
_PLAIN_WORD = re.compile(r"(?<!\S)[A-Za-z_]{1,80}+(?=[.,:]?(?:\s|$))")
# One out-of-bounds access can end in any of these, depending on what was in that memory: top_k above the vocabulary
# gives SIGSEGV for one prompt and SIGABRT for the next. Telling them apart would derail a bisect or a shrink.
_MEMORY_FAULTS = ("SIGSEGV", "SIGBUS", "SIGABRT", "0xC0000005", "0xC0000374", "0xC0000409")
_GENERATION = "generator", "prefill", "decode"  # damaged memory can show in any of these stages, from run to run
_STAGE_WORDS = {"run": "the run", WRONG_STAGE: "the result"}
_TELLING_WORDS = 12
_READ_CHARACTERS = 4000


@dataclass(frozen=True)
class Signature:
    """The parts of an Outcome that identify a failure. Runs with equal signatures failed in the same way."""

    status: str
    stage: str = ""
    cause: str = ""  # the exit status, the HRESULT, the known issue, or else the message's plain words
    has_code: bool = False  # whether `cause` is a status code that the error message contained
    seen_as: str = field(default="", compare=False)  # the actual exit status, to show when `cause` covers several
    seen_in: str = field(default="", compare=False)  # likewise for the stage

    def __str__(self) -> str:
        stage = self.seen_in or self.stage
        parts = f"{self.status} in {_STAGE_WORDS.get(stage, stage)}", self.seen_as or self.cause
        return "ok" if self.status == "ok" else ": ".join(filter(None, parts))


def signature_of(outcome: Outcome) -> Signature:
    if outcome.status == "ok":
        return Signature("ok")
    if outcome.status != "error":
        name = outcome.exit.name if outcome.exit else ""
        if not name.startswith(_MEMORY_FAULTS):
            return Signature(outcome.status, outcome.stage, name)
        stage = "generation" if outcome.stage in _GENERATION else outcome.stage
        return Signature(outcome.status, stage, "memory fault", seen_as=name, seen_in=outcome.stage)
    if outcome.stage == WRONG_STAGE:
        return Signature("error", outcome.stage, "it differs from the CPU's")
    message = (outcome.error or "")[:_READ_CHARACTERS]
    known = explain_log(message)
    if known.codes:
        return Signature("error", outcome.stage, known.codes[0].name, has_code=True)
    words = _PLAIN_WORD.findall(_INCIDENTAL.sub(" ", message))[:_TELLING_WORDS]
    return Signature("error", outcome.stage, known.findings[0].id if known.findings else " ".join(words))


def verdict(expected: Outcome | None, seen: Outcome) -> Verdict:
    """Say whether the run `seen` repeats the failure `expected`.

    If `expected` is missing, succeeded or never ran, there is no failure to repeat: the result is "succeeded" or
    "failed".
    """
    if expected is None or expected.status == "ok" or expected.blocked:
        return "succeeded" if seen.status == "ok" else "failed"
    if seen.status == "ok":
        return "not reproduced"
    return "reproduced" if signature_of(expected) == signature_of(seen) else "different failure"
