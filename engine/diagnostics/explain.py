"""Explain a log from any program that uses the runtime: its known causes, and what else can be read from it."""

import itertools
from collections.abc import Iterator
from pathlib import PureWindowsPath

import msgspec
from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UserError
from engine.base.log_search import as_bytes, compile_linear
from engine.case import Finding
from engine.diagnostics import packages
from engine.diagnostics.clues import Clues, read_clues
from engine.diagnostics.compatibility import judge_package
from engine.diagnostics.faults import FaultingModule, faulting_module_in
from engine.diagnostics.log_codes import Code, codes_in
from engine.diagnostics.next_steps import next_steps, suits_probe

LOG_LIMIT_BYTES = 16 * 2**20
_FINDING, _MOST_STATED = r"(?m)^\*\*([^*\n]+)\*\* \(`([\w-]+)`\)(?:: `([^`\n]+)`)?", 10


class Explanation(msgspec.Struct, frozen=True):
    """What a log reveals. `findings` holds only known causes, likeliest first, and `next_steps` is never empty."""

    findings: list[Finding]
    codes: list[Code]
    clues: Clues
    next_steps: list[str]
    faulting_module: FaultingModule | None = None
    libraries: dict[str, str | None] = {}  # the version of each that a minidump or a report lists, by its path

    def with_findings(self, findings: list[Finding]) -> "Explanation":
        findings = known_issues.first_of_each(findings)
        return replace(self, findings=findings, next_steps=next_steps(self.clues, findings, has_codes=bool(self.codes)))

    @property
    def suggests_probe(self) -> bool:
        return suits_probe(self.clues, self.findings)

    @property
    def headline(self) -> str:
        """The sentence to show when there are no findings."""
        if self.clues.message or self.codes:
            return "No known cause matches this text. This is what can be read from it:"
        return "No known failure was found in this text."

    def facts(self) -> dict[str, str]:
        """Return what to show after the findings, each under its heading: the clues if no cause is known, and codes."""
        facts = {} if self.findings else self.clues.by_heading()
        facts |= {"Faulting module": str(self.faulting_module)} if self.faulting_module else {}
        facts |= {code.name: code.meaning for code in self.codes}
        return facts | {
            PureWindowsPath(path).name: f"{version or 'no version'}, {path}" for path, version in self.libraries.items()
        }


def check_length(text: str) -> None:
    if len(text) > LOG_LIMIT_BYTES:
        raise UserError(f"The log has more than {LOG_LIMIT_BYTES:,} characters. Paste only the part around the error.")


def explain_log(text: str, *, name_lines: bool = True) -> Explanation:
    """Match a log against the known issues, and read its codes and its error. A package list in it is used too."""
    check_length(text)
    log = as_bytes(text)
    listed, nuget, module = packages.listed_in(log), packages.nuget_in(log), faulting_module_in(log)
    facts = packages.facts(listed) | packages.nuget_facts(nuget) | packages.LISTED | (module.facts() if module else {})
    findings = known_issues.match_log(log, facts, name_lines=name_lines)
    listed |= {str(packages.as_wheel(name)): version for name, version in nuget.items()}
    explanation = Explanation([], codes_in(log), read_clues(log), [], module)
    return explanation.with_findings([*_stated(log), *findings, *_bad_releases(listed)])


def _stated(log: bytes) -> Iterator[Finding]:
    """Yield the findings in the summary of one of our reports, which may rest on facts that its text does not hold."""
    known = {(issue.title, issue.id): issue for issue in known_issues.issues() if "{" not in issue.cause}
    for line in itertools.islice(compile_linear(_FINDING).finditer(log), _MOST_STATED):
        title, name, evidence = ((part or b"")[:500].decode("utf-8", "ignore") for part in line.groups())
        if issue := known.get((title, name)):
            yield issue.finding(evidence)


def _bad_releases(listed: dict[str, str]) -> Iterator[Finding]:
    """Yield what `doctor` would say of these packages' versions."""
    for name, version in listed.items():
        if (judgement := judge_package(name, version, listed.get("numpy"))).finding:
            yield known_issues.general_issue(judgement.finding).finding(
                f"{name} {version} is listed. {judgement.reason}"
            )
