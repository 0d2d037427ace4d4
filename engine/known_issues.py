"""Find the known issues that explain a failure, by matching its log and facts about the computer and the model.

The issues are in resources/known_issues.toml, whose header describes the match rules.
"""

import functools
import re
import tomllib
from collections.abc import Iterable, Mapping

import msgspec

import resources
from engine.base.log_search import LogIndex, Pattern, PatternSet, as_bytes
from engine.case import Finding

Facts = Mapping[str, str]  # the name of each fact that is true, and its evidence

_GUESS_BELOW = 30  # a match with a lower weight is reported only if it is the best one
_PHRASE = re.compile(r"(?<!\?P)<([a-z-]{1,30}+)>")


class MatchRule(msgspec.Struct, forbid_unknown_fields=True):
    """One way to recognise an issue. It needs every pattern in `all`, none in `unless`, and every one of `facts`."""

    weight: int
    all: list[str] = []
    unless: list[str] = []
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
    replaces: list[str] = []  # the ids of issues that this one only resembles, and that are not shown beside it

    def finding(self, evidence: str, names: Mapping[str, str] | None = None) -> Finding:
        """Return the issue as a finding. `names` has the text of each named group that its cause and fix mention."""
        cause, fix = (text.format_map(names) if names else text for text in (self.cause, self.fix))
        return Finding(self.id, self.title, cause, fix, self.affects, self.link, evidence, actions=self.actions)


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


def match(text: str, facts: Facts) -> list[Finding]:
    """Return a finding for each issue that the log `text` and the `facts` match, likeliest first, one for each id."""
    return match_log(as_bytes(text), facts, name_lines=False)


def match_log(log: bytes, facts: Facts, *, name_lines: bool) -> list[Finding]:
    """Do as `match` for a log from `as_bytes`. With `name_lines`, each finding's evidence gives its line's number."""
    index = LogIndex(log, _pattern_set())
    find = functools.cache(lambda source: index.find(pattern_of(source)))

    def holds(rule: MatchRule) -> bool:
        return (
            all(name in facts for name in rule.facts) and all(map(find, rule.all)) and not any(map(find, rule.unless))
        )

    rules = sorted(((rule, issue) for issue in issues() for rule in issue.rules), key=lambda pair: -pair[0].weight)
    findings: list[Finding] = []
    settled: set[str] = set()
    for rule, issue in rules:
        if issue.id not in settled and (rule.weight >= _GUESS_BELOW or not findings) and holds(rule):
            hits = [hit for source in rule.all if (hit := find(source))]
            evidence = [facts[name] for name in rule.facts]
            if name_lines and hits:
                evidence.append(f"See line {index.line_of(hits[0])}.")
            names = {name: text for hit in hits for name, text in hit.groups.items()}
            findings.append(issue.finding(" ".join(filter(None, evidence)), names))
            settled.update([issue.id, *issue.replaces])
    return findings


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """Return the first finding with each id, in their original order."""
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.id, finding)
    return list(first.values())


@functools.cache
def pattern_of(source: str) -> Pattern:
    """Return a pattern as the rules write it, with each <phrase> filled in."""
    while _PHRASE.search(source):
        source = _PHRASE.sub(lambda name: f"({_table().phrases[name[1]]})", source)
    return Pattern.parse(source)


@functools.cache
def _pattern_set() -> PatternSet:
    return PatternSet(pattern_of(each) for issue in issues() for rule in issue.rules for each in rule.all + rule.unless)
