"""Find the known issues that explain a failure, by matching its log and facts about the computer and the model.

The issues are in resources/known_issues.toml, whose header describes the match rules.
"""

import bisect
import functools
import itertools
import re
import tomllib
from collections.abc import Iterable, Mapping

import msgspec

import resources
from engine.case import Finding

Facts = Mapping[str, str]  # the name of each fact that is true, and its evidence

_NOISE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|(?<![0-9A-Fa-f])0000[0-9A-Fa-f]{12}(?![0-9A-Fa-f])")  # colours, addresses
_DECIMAL_CODE = re.compile(r"(?<![\w.])(-[12]\d{9}|[234]\d{9})(?!\w|\.\d)")
_GUESS_BELOW = 30  # a match with a lower weight is reported only if it is the best one
_GAP = ".{0,700}?"


class MatchRule(msgspec.Struct, forbid_unknown_fields=True):
    """One way to recognise an issue. It holds if every pattern in `all` is found and every one of `facts` is true."""

    weight: int
    all: list[str] = []
    facts: list[str] = []


class Issue(msgspec.Struct, forbid_unknown_fields=True):
    """A known failure: its cause, its fix, and the match rules, any one of which identifies it."""

    id: str
    title: str
    cause: str
    fix: str
    rules: list[MatchRule]
    affects: str = ""
    link: str = ""
    actions: list[str] = []

    def finding(self, evidence: str) -> Finding:
        return Finding(
            self.id, self.title, self.cause, self.fix, self.affects, self.link, evidence, actions=self.actions
        )


class _Table(msgspec.Struct):
    phrases: dict[str, str]
    issue: list[Issue]


@functools.cache
def _table() -> _Table:
    return msgspec.convert(tomllib.loads(resources.read_text("known_issues.toml")), _Table)


def issues() -> list[Issue]:
    return _table().issue


def general_issue(issue_id: str) -> Issue:
    """Return the most general of the issues that share this id, which the file lists last."""
    return [issue for issue in issues() if issue.id == issue_id][-1]


def normalise(text: str) -> str:
    """Remove colour codes and memory addresses from a log, and rewrite decimal status codes in hex.

    Every line keeps its number, so that a finding can point to a line of the original.
    """
    text = _NOISE.sub("", re.sub(r"\r+\n?", "\n", text.replace("\0", "")))
    return _DECIMAL_CODE.sub(lambda match: f"0x{int(match[0]) & 0xFFFFFFFF:08X}", text)


def match(text: str, facts: Facts, *, name_lines: bool = False) -> list[Finding]:
    """Return a finding for each issue that the log `text` and the `facts` match, likeliest first, one for each id.

    With `name_lines`, a finding's evidence includes the number of the line that matched.
    """
    lines = ["".join(line.split()).lower() for line in normalise(text).split("\n")]
    squeezed, line_ends = "".join(lines), list(itertools.accumulate(map(len, lines)))
    search = functools.cache(lambda source: _compile(source).search(squeezed))
    scored: list[tuple[int, Finding]] = []
    for issue in issues():
        holding = [s for s in issue.rules if all(name in facts for name in s.facts) and all(map(search, s.all))]
        if rule := max(holding, key=lambda rule: rule.weight, default=None):
            evidence = [facts[name] for name in rule.facts]
            if name_lines and rule.all and (found := search(rule.all[0])):
                evidence.append(f"See line {bisect.bisect_right(line_ends, found.start()) + 1}.")
            scored.append((rule.weight, issue.finding(" ".join(filter(None, evidence)))))
    scored.sort(key=lambda pair: -pair[0])
    return first_of_each(finding for rank, (weight, finding) in enumerate(scored) if weight >= _GUESS_BELOW or not rank)


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """Return the first finding with each id, in their original order."""
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.id, finding)
    return list(first.values())


@functools.cache
def _compile(source: str) -> re.Pattern[str]:
    """Compile a rule's pattern, to be searched for in text that is in lower case and has no white space."""
    source = re.sub(r"<(\w+)>", lambda name: f"({_table().phrases[name[1]]})", source).replace("~", _GAP)
    # Lower-casing both sides is several times quicker than re.IGNORECASE. Escapes such as \W keep their case.
    return re.compile(re.sub(r"\\.|[A-Z ]", lambda m: m[0] if len(m[0]) == 2 else m[0].lower().strip(), source))
