"""Check a model before a worker loads it, and correct in memory what is safe to correct."""

from __future__ import annotations  # so that naming a type of `models` does not import onnx

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import models
from engine.base.background import off_loop
from engine.case import Finding, Level
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.models.folder import GenaiFolder
from engine.models.memory import Estimate
from engine.prompt.options import context_for
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime
from engine.worker import protocol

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
    """What the check found, and what it learned about the model on the way."""

    findings: list[Finding]  # those that can block the load come first
    folder: GenaiFolder | None  # None if nothing could load
    config: dict[str, Any] | None = None  # stands in for genai_config.json
    context: int | None = None
    estimate: Estimate | None = None
    budget_bytes: int | None = None
    is_fp16: bool = False
    is_quantised: bool = False

    @property
    def reason(self) -> str:
        """Why the load is blocked, if it is."""
        return self.findings[0].evidence or self.findings[0].title

    @property
    def notices(self) -> list[str]:
        """What was corrected or left out, in words for the user."""
        changes = (f for f in self.findings if f.level == "corrected" or f.id == models.OPTION_LEFT_OUT.id)
        return [f"{finding.title}. {finding.evidence}" for finding in changes]

    def blocks(self, force: bool) -> bool:
        """Return whether the model must not be loaded. `force` overrides warnings, but not problems."""
        return any(f.level == "problem" or (f.level == "warning" and not force) for f in self.findings)


class Preflight:
    """Remembers its slow answers, so that checking again before each message costs little."""

    def __init__(self) -> None:
        self._unknown_keys: dict[object, list[list[str]]] = {}
        self._fitted: object = None  # the model, device and context that were last found to fit into memory

    async def check(
        self,
        path: Path,
        device: Device,
        context: int | None,
        own_pid: int | None = None,
        runtime: Runtime | None = None,
        *,
        asks_genai: bool = True,
        copies_weights: bool = False,
    ) -> Clearance:
        """Check the model in `path` for a device. `own_pid` is a worker whose memory the load would free.

        Without `asks_genai`, it is for the backend `direct`, whatever GenAI would make of it. `copies_weights` counts
        the memory of the CPU's quick prefill.
        """
        inspection = await off_loop(lambda: models.inspect_model(path, device.provider))
        folder, findings = inspection.folder, list(inspection.findings)
        if folder is None:
            return Clearance(findings, None)
        asks_genai = asks_genai and not folder.is_direct_only
        folder = folder if asks_genai else folder.for_direct()
        config = folder.config_for_runtime()
        if asks_genai and (unknown := await self._ask_runtime(folder, runtime)):
            config = _without(folder.safe_config(), unknown)
            # A key about the model may change what its graph means. One about the search cannot: we set those.
            level: Level = "warning" if any(key[0] == "model" for key in unknown) else "corrected"
            keys = ", ".join(map(".".join, unknown))
            evidence = f"This runtime does not know {keys}, so the model loads only if that is left out."
            findings.append(models.check_finding("config-parse", level, evidence))
        context = min(context_for(context, folder.config), folder.config.model.context_length)
        estimate, budget = inspection.estimate(context, device.provider, copies_weights=copies_weights), None
        trial = folder.stamp, device.key, context, copies_weights
        if trial != self._fitted:  # so that the GPU is not asked for each message
            budget = await off_loop(provider_of(device).budget_bytes, device, own_pid)
            findings += (too_large := models.too_large(estimate, context, budget, device.name))
            self._fitted = None if too_large else trial
        findings.sort(key=lambda f: f.level == "corrected")
        is_fp16 = inspection.graph is not None and inspection.graph.value_bytes == 2
        is_quantised = inspection.graph is not None and inspection.graph.is_quantised
        return Clearance(findings, folder, config, context, estimate, budget, is_fp16, is_quantised)

    async def _ask_runtime(self, folder: GenaiFolder, runtime: Runtime | None) -> list[list[str]]:
        """Return the keys of the model's configuration that the runtime does not know, by asking a worker."""
        if (key := (folder.stamp, runtime)) not in self._unknown_keys:
            config, unknown = folder.safe_config(), []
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


def _keys(value: object) -> set[str]:
    return {*value, *(key for item in value.values() for key in _keys(item))} if isinstance(value, dict) else set()


def _without(config: dict[str, Any], paths: list[list[str]]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for path in paths:
        protocol.remove_key(config, path)
    return config
