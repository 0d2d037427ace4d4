"""Find the known causes of a failure, either in a log from any program or in the Outcome of one of our runs."""

import re
from typing import BinaryIO

import msgspec

from engine import known_issues, models
from engine.base import paths
from engine.base.errors import UserError
from engine.base.files import read_limited
from engine.case import Case, Finding, Outcome
from engine.diagnostics import packages
from engine.inference import codes
from engine.models.folder import open_folder
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.table import provider_of
from engine.runtimes.store import RuntimeStore

LOG_LIMIT_BYTES = 16 * 2**20
_MOST_CODES = 10
_CODE = re.compile(
    r"(?:0x|tid\(\w+\) |(?<!\w)(?=8007|8000400|887A|C0000))([8C][0-9A-F]{7}|E06D7363)(?!\w)", re.IGNORECASE
)
_KILL_CODES = (-9, -15, 1, 15)  # SIGKILL and SIGTERM; on Windows, Task Manager gives 1 and psutil gives 15
_SIGNAL = re.compile(r"\bSIG(?:ABRT|BUS|FPE|ILL|KILL|SEGV|TERM|TRAP)\b")


class Code(msgspec.Struct, frozen=True):
    """A Windows status code or a POSIX signal that a log mentions, with its meaning in plain words."""

    name: str
    meaning: str


class Explanation(msgspec.Struct, frozen=True):
    """What a log reveals: the known issues that match it, likeliest first, and the status codes in it."""

    findings: list[Finding]
    codes: list[Code]


def read_log(stream: BinaryIO, name: object) -> str:
    """Read a log in any encoding. `name` is what error messages call it.

    Every pattern that we match is ASCII, so dropping NULs and undecodable bytes is enough to read UTF-16, any code
    page, and the mixture of them that the runtime writes.
    """
    data = read_limited(stream, LOG_LIMIT_BYTES, name)
    if data.startswith(b"PK\x03\x04"):
        raise UserError(f"{name} is a zip file, not a log. Unpack it, and give one of the logs inside.")
    return data.replace(b"\0", b"").decode("utf-8-sig", "ignore")


def explain_log(text: str) -> Explanation:
    """Match a log against the known issues, and decode its status codes. A package list in it is used too."""
    if len(text) > LOG_LIMIT_BYTES:
        raise UserError(f"The log has more than {LOG_LIMIT_BYTES:,} characters. Paste only the part around the error.")
    plain = known_issues.normalise(text)
    findings = known_issues.match(plain, packages.facts(packages.listed_in(plain)), name_lines=True)
    numbers = list(dict.fromkeys(int(digits, 16) for digits in _CODE.findall(plain)))[:_MOST_CODES]
    decoded = [Code(*codes.windows_code(number)) for number in numbers]
    decoded += [Code(name, codes.signal_meaning(name)) for name in dict.fromkeys(_SIGNAL.findall(plain))]
    return Explanation(findings, decoded)


def explain_outcome(case: Case, outcome: Outcome, library: Library, devices: DeviceList) -> list[Finding]:
    """Return the known causes of a failed run, from its errors and from facts about the packages and the model.

    This reads the model's graph, which is slow, so call it on a thread.
    """
    if outcome.status == "ok" or outcome.blocked:
        return outcome.findings
    runtime = RuntimeStore(paths.runtimes()).get(outcome.runtime)
    versions = {name: found.version for name, found in packages.installed(runtime.site if runtime else None).items()}
    facts = packages.facts(versions) | _model_facts(case, outcome, library, devices)
    if outcome.device and provider_of(outcome.device).uses_direct3d:
        facts["on-directml"] = ""
    if outcome.status == "hang":
        facts["hung"] = ""
    # While the worker is starting, exit code 1 means that Python itself failed, not that it was killed.
    if outcome.exit and outcome.exit.code in _KILL_CODES and outcome.stage != "start":
        facts["killed"] = ""
    # Skip Python's own lines. They repeat the error, and on Windows also report exceptions that a driver handled.
    errors = [line.text for line in outcome.log if line.severity == "error" and line.source != "python"]
    return known_issues.match("\n".join([outcome.error or "", str(outcome.exit or ""), *errors]), facts)


def _model_facts(case: Case, outcome: Outcome, library: Library, devices: DeviceList) -> dict[str, str]:
    """Return the facts about the Case's model that match rules can require, each with its evidence."""
    try:
        folder = open_folder(library.find(case.model.name).path_for(devices.layout_of(outcome.device)))
        facts = models.read_graph_facts(folder).facts(provider_of(outcome.device or devices.cpu))
    except (UserError, OSError):
        return {}  # the runtime's error message already says what is wrong with the files
    top_k, vocabulary = outcome.search.get("top_k", 0), folder.config.model.vocab_size
    if top_k > vocabulary:
        facts["top-k-above-vocabulary"] = f"top_k is {top_k:,}, and the vocabulary has {vocabulary:,} tokens."
    return facts
