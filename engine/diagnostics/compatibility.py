"""Look up a version in resources/compatibility.toml, which lists those that are known to work or to fail."""

import functools
import tomllib

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

import resources
from engine.diagnostics.records import VersionVerdict


class Judgement(msgspec.Struct, frozen=True):
    """What is known about one version: whether it works and, if it does not, why."""

    verdict: VersionVerdict = "unknown"
    reason: str = ""
    finding: str | None = None  # the id of the known issue behind a bad verdict


FINE, UNKNOWN = Judgement("fine"), Judgement()


class _Bad(msgspec.Struct, forbid_unknown_fields=True):
    range: str
    reason: str
    finding: str | None = None


class _Subject(msgspec.Struct, forbid_unknown_fields=True):
    fine: str
    bad: list[_Bad] = []
    needs: dict[str, str] = {}  # the oldest ONNX Runtime that each GenAI release accepts, newest release first


@functools.cache
def subjects() -> dict[str, _Subject]:
    """Return the compatibility table, keyed by what it judges: a package, a DLL, or a property of the system."""
    return msgspec.convert(tomllib.loads(resources.read_text("compatibility.toml")), dict[str, _Subject])


def bad(reason: str, finding: str | None = None) -> Judgement:
    """Return a "known bad" judgement. `finding` is the id of the known issue that explains it, if there is one."""
    return Judgement("known bad", reason, finding)


def judge(subject: str, version: str | None) -> Judgement:
    """Judge a version of `subject`. The result is UNKNOWN if the table does not cover it or it cannot be parsed."""
    known, parsed = subjects().get(subject.lower()), _parse(version)
    if known is None or parsed is None:
        return UNKNOWN
    for entry in known.bad:
        if SpecifierSet(entry.range).contains(parsed, prereleases=True):
            return bad(entry.reason, entry.finding)
    return FINE if SpecifierSet(known.fine).contains(parsed, prereleases=True) else UNKNOWN


def judge_pair(genai: str, genai_version: str, runtime_version: str) -> Judgement | None:
    """Return a bad judgement if ONNX Runtime is too old for this release of the package `genai`, or else None."""
    known, ours, theirs = subjects().get(genai), _parse(genai_version), _parse(runtime_version)
    if known and ours and theirs:
        oldest = next((needed for since, needed in known.needs.items() if ours >= Version(since)), None)
        if oldest and theirs < Version(oldest):
            return bad(f"{genai} {genai_version} needs at least {oldest}.", "stale-runtime-dll")
    return None


def judge_package(name: str, version: str, numpy: str | None) -> Judgement:
    """Judge one of the runtime's packages. One that only NumPy 2 breaks is not bad beside another NumPy."""
    judgement = judge(name, version)
    return UNKNOWN if judgement.finding == "numpy-abi" and not (numpy or "").startswith("2.") else judgement


def _parse(version: str | None) -> Version | None:
    try:
        return Version(version or "")
    except InvalidVersion:
        return None
