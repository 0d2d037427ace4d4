"""Check a model before it loads, and correct in memory what is safe to correct."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.base.background import in_thread
from engine.case import Finding, Level
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.models.folder import GenaiFolder, stamp_of
from engine.prompt.options import context_for
from engine.providers import usage
from engine.providers.devices import Device
from engine.runtimes.store import Runtime
from engine.worker import protocol

if TYPE_CHECKING:
    from engine.models.check import Inspection
    from engine.models.memory import Estimate

# Every release knows these. For any other key, the runtime itself is asked.
_COMMON_KEYS = frozenset(
    """model search bos_token_id context_length decoder eos_token_id pad_token_id type vocab_size session_options
    filename head_size hidden_size inputs outputs num_attention_heads num_hidden_layers num_key_value_heads log_id
    provider_options input_ids attention_mask position_ids past_key_names past_value_names logits present_key_names
    present_value_names diversity_penalty do_sample early_stopping length_penalty max_length min_length num_beams
    no_repeat_ngram_size num_return_sequences past_present_share_buffer repetition_penalty temperature top_k
    top_p enableGraphCapture""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Clearance:
    findings: list[Finding]
    folder: GenaiFolder | None
    config: dict[str, Any] | None = None  # stands in for genai_config.json
    context: int | None = None
    estimate: "Estimate | None" = None
    budget_bytes: int | None = None
    is_fp16: bool = False

    def blocks(self, force: bool) -> bool:
        return any(f.level == "problem" or (f.level == "warning" and not force) for f in self.findings)


class Preflight:
    def __init__(self) -> None:
        self._unknown_keys: dict[object, list[list[str]]] = {}
        self._fitted: object = None

    async def check(
        self,
        path: Path,
        device: Device,
        context: int | None,
        own_pid: int | None = None,
        runtime: Runtime | None = None,
    ) -> Clearance:
        """`own_pid` is a worker whose memory would be free again."""
        inspection = await in_thread(lambda _: _inspect(path, device.provider, stamp_of(path)))
        from engine.models import check  # by now imported, off the event loop

        folder, findings = inspection.folder, list(inspection.findings)
        if folder is None:
            return Clearance(findings, None)
        config = folder.config_for_runtime()
        if unknown := await self._ask_runtime(folder, runtime):
            config = _without(folder.raw_config(), unknown)
            # A key about the model may change what its graph means. One about the search cannot: we set those.
            level: Level = "warning" if any(keys[0] == "model" for keys in unknown) else "corrected"
            evidence = f"This runtime does not know {', '.join(map('.'.join, unknown))}, so it loads only without."
            findings.append(check.finding("config-parse", level, evidence))
        context = min(context_for(context, folder.config), folder.config.model.context_length)
        estimate, budget = inspection.estimate(context, device.provider), None
        if (trial := (folder.stamp, device.key, context)) != self._fitted:  # not again for each message
            budget = await in_thread(lambda _: usage.budget_bytes(device, own_pid))
            findings += (too_large := check.too_large(estimate, context, budget, device.name))
            self._fitted = None if too_large else trial
        findings.sort(key=lambda f: f.level == "corrected")
        is_fp16 = inspection.graph is not None and inspection.graph.value_bytes == 2
        return Clearance(findings, folder, config, context, estimate, budget, is_fp16)

    async def _ask_runtime(self, folder: GenaiFolder, runtime: Runtime | None) -> list[list[str]]:
        if (key := (folder.stamp, runtime)) not in self._unknown_keys:
            config, unknown = folder.raw_config(), []
            if not _keys(config) <= _COMMON_KEYS:
                worker = WorkerClient(lambda _: None, runtime)
                try:
                    unknown = (await worker.request(protocol.ParseConfig(config), protocol.ConfigParsed)).unknown_keys
                except WorkerError:
                    pass  # the load will fail in the same way, and is the better place to explain it
                finally:
                    worker.kill()
            self._unknown_keys[key] = unknown
        return self._unknown_keys[key]


@functools.lru_cache(maxsize=8)
def _inspect(path: Path, provider: str, _stamp: object) -> "Inspection":
    from engine.models.check import inspect

    return inspect(path, provider)


def _keys(value: object) -> set[str]:
    return {*value, *(key for item in value.values() for key in _keys(item))} if isinstance(value, dict) else set()


def _without(config: dict[str, Any], paths: list[list[str]]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for path in paths:
        protocol.remove_key(config, path)
    return config
