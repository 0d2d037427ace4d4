"""Find the known causes of one of our own failed runs."""

from engine import known_issues, models
from engine.base import paths
from engine.base.errors import UserError
from engine.case import Case, Finding, Outcome
from engine.diagnostics import packages
from engine.models.folder import open_folder
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.table import provider_of
from engine.runtimes.store import RuntimeStore

_KILL_CODES = (-9, -15, 1, 15)  # SIGKILL and SIGTERM; on Windows, Task Manager gives 1 and psutil gives 15


def explain_outcome(case: Case, outcome: Outcome, library: Library, devices: DeviceList) -> list[Finding]:
    """Return the known causes of a failed run, from its errors and from facts about the packages and the model.

    This reads the model's graph, which is slow, so call it on a thread.
    """
    if outcome.status == "ok" or outcome.blocked:
        return outcome.findings
    runtime = RuntimeStore(paths.runtimes()).get(outcome.runtime)
    versions = {name: found.version for name, found in packages.installed(runtime.site if runtime else None).items()}
    facts = packages.facts(versions) | {"own-run": ""} | _model_facts(case, outcome, library, devices)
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
