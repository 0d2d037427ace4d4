"""Find the known causes of one of our own failed runs."""

import json
import re
from pathlib import Path

from engine import known_issues, models
from engine.base import paths
from engine.base.errors import UserError
from engine.case import Case, Finding, Outcome
from engine.diagnostics import packages
from engine.diagnostics.faults import culprit_in
from engine.models.folder import open_folder
from engine.models.graph_facts import high_rank_matmuls, outline
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.table import provider_of
from engine.runtimes.store import RuntimeStore

_REFUSED_KEY = re.compile(r'JSON Error: [\w:]{0,200} ?Unknown value:? "?([\w.]{1,200})')
# In the worker, any other module was called by the runtime, so a crash in it does not tell whose fault it is.
_TELLING_FAULTS = "fault-in-driver", "fault-in-old-vc-runtime"
_KILL_CODES = (-9, -15, 1, 15)  # SIGKILL and SIGTERM; on Windows, Task Manager gives 1 and psutil gives 15


def explain_outcome(case: Case, outcome: Outcome, library: Library, devices: DeviceList) -> list[Finding]:
    """Return the known causes of a failed run, from its errors and from facts about the packages and the model.

    This reads the model's graph, which is slow, so call it on a thread.
    """
    if outcome.status == "ok" or outcome.blocked:
        return outcome.findings
    runtime = RuntimeStore(paths.runtimes()).get(outcome.runtime)
    site = [str(runtime.site)] if runtime and runtime.site else None
    versions = {name: found.version for name, found in packages.installed(site).items()}
    facts = packages.facts(versions) | {"own-run": ""} | model_facts(case, outcome, library, devices)
    if outcome.device and provider_of(outcome.device).uses_direct3d:
        facts["on-directml"] = ""
    if outcome.crash and (culprit := culprit_in(outcome.crash.native_stack, outcome.libraries)):
        facts |= {name: text for name, text in culprit.facts().items() if name in _TELLING_FAULTS}
    if outcome.status == "hang":
        facts["hung"] = ""
    # While the worker is starting, exit code 1 means that Python itself failed, not that it was killed.
    if outcome.exit and outcome.exit.code in _KILL_CODES and outcome.stage != "start":
        facts["killed"] = ""
    # Skip Python's own lines. They repeat the error, and on Windows also report exceptions that a driver handled.
    errors = [line.text for line in outcome.log if line.severity == "error" and line.source != "python"]
    return known_issues.match("\n".join([outcome.error or "", str(outcome.exit or ""), *errors]), facts)


def model_facts(case: Case, outcome: Outcome, library: Library, devices: DeviceList) -> dict[str, str]:
    """Return the facts about the Case's model that match rules can require, each with its evidence."""
    try:
        if case.graph:
            deep = high_rank_matmuls(outline(Path(case.model.name)).graph)
            return {"high-rank-matmul": f"The MatMul node {deep[0]} has more than four dimensions."} if deep else {}
        folder = open_folder(library.find(case.model.name).path_for(devices.layout_of(outcome.device)))
        facts = models.read_graph_facts(folder).facts(provider_of(outcome.device or devices.cpu))
    except (UserError, OSError):
        return {}  # the runtime's error message already says what is wrong with the files
    if (key := _REFUSED_KEY.search(outcome.error or "")) and f'"{key[1]}"' not in json.dumps(folder.document):
        facts["our-setting"] = f"The key is {key[1]}."
    top_k, vocabulary = outcome.search.get("top_k", 0), folder.config.model.vocab_size
    if isinstance(top_k, int | float) and top_k > vocabulary:  # a captured program may have passed anything
        facts["top-k-above-vocabulary"] = f"top_k is {top_k:,}, and the vocabulary has {vocabulary:,} tokens."
    return facts
