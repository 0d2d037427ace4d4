"""Find, from a model's files alone, what would make it fail on a device."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UserError
from engine.base.units import format_bytes
from engine.case import Finding
from engine.models import memory
from engine.models.damage import check_finding, damage_of, not_a_model
from engine.models.folder import CONFIG_NAME, GenaiFolder, file_stamp, open_folder
from engine.models.graph_facts import GraphFacts, graph_files, read_graph_facts
from engine.models.hazards import hazards_of
from engine.models.template import read_template
from engine.providers.provider import Provider
from engine.providers.table import provider_named


@dataclass
class Inspection:
    """What the check of a model's files found, and what it learned about the model on the way."""

    findings: list[Finding] = field(default_factory=list)
    folder: GenaiFolder | None = None  # None if the files are unsafe, damaged or incomplete
    graph: GraphFacts | None = None
    weights_bytes: int = 0

    def estimate(self, context: int, provider: str, *, copies_weights: bool = False) -> memory.Estimate | None:
        """Estimate the memory that the model needs at a context length, or return None if its graph was not read."""
        if self.folder is None or self.graph is None:
            return None
        barely_read_bytes = self.graph.lookup_bytes if provider_named(provider).maps_weights else 0
        barely_read_bytes = max(barely_read_bytes, self.graph.idle_bytes * self.folder.is_direct_only)
        weights_bytes = self.weights_bytes - barely_read_bytes + self.graph.quantised_weights * copies_weights
        shape = memory.shape_of(self.folder)
        if self.folder.is_direct_only:  # whose layers differ
            shape = replace(shape, cache_width=self.graph.cache_width, is_direct_only=True)
        return memory.estimate(weights_bytes, shape, context, provider, self.graph.value_bytes)


def inspect_model(path: Path, provider: str) -> Inspection:
    """Check that a model's files are safe and whole, and that its graph suits `provider`, without loading it.

    Asking again about unchanged files is quick.
    """
    try:
        folder = open_folder(path)
    except UserError as error:
        return Inspection([not_a_model(path, str(error))])
    findings = sorted([*hazards_of(folder), *damage_of(folder)], key=lambda finding: finding.level != "problem")
    if any(finding.level == "problem" for finding in findings):
        return Inspection(findings)
    if not folder.is_plain_utf8:
        saved = f"It was saved with a byte-order mark or as UTF-16, so the runtime gets a clean copy of {CONFIG_NAME}."
        findings.append(check_finding("config-parse", "corrected", saved, f"{CONFIG_NAME} is not plain UTF-8"))
    if not folder.traits.encoding and not _has_template(folder):
        findings.append(check_finding("no-chat-template", "corrected", "It is given a plain transcript instead."))
    if not folder.config.model.decoder.filename:  # a pipeline, whose needs only the runtime can tell
        return Inspection(findings, folder)
    graph = _graph_facts(folder, file_stamp(file := folder.graph_path))
    files = [file, *(file.parent / name for name in graph_files(file).sizes)]
    findings = [*_unsuited(folder, graph, provider_named(provider)), *findings]
    return Inspection(findings, folder, graph, sum(each.stat().st_size for each in files))


def too_large(estimate: memory.Estimate | None, context: int, budget_bytes: int | None, device: str) -> list[Finding]:
    """Return a warning if the estimate exceeds the device's memory budget. The list is empty if either is unknown."""
    if estimate is None or not budget_bytes or estimate.total_bytes <= budget_bytes:
        return []
    evidence = f"At a context of {context:,} it needs about {estimate}, and {device} has {format_bytes(budget_bytes)}."
    return [check_finding("out-of-memory", "warning", evidence, "The model will not fit at this context")]


def _unsuited(folder: GenaiFolder, graph: GraphFacts, provider: Provider) -> list[Finding]:
    """Return findings for whatever in the model's graph or configuration does not suit the provider."""
    findings = [
        replace(issue.finding(evidence), level="warning")
        for fact, evidence in graph.facts(provider).items()
        for issue in known_issues.issues()
        if any(fact in rule.facts for rule in issue.rules)
    ]
    if provider.needs_shared_buffer and not folder.config.search.past_present_share_buffer:
        findings.append(
            check_finding("share-buffer-shape", "corrected", "It is switched on in memory; the file is unchanged.")
        )
    return findings


@functools.lru_cache(maxsize=8)
def _graph_facts(folder: GenaiFolder, _graph_stamp: object) -> GraphFacts:
    return read_graph_facts(folder)


@functools.lru_cache(maxsize=8)
def _has_template(folder: GenaiFolder) -> bool:
    return read_template(folder.path) is not None
