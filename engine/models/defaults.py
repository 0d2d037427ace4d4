"""What a model gets if nothing is asked for: its makers' sampling, and as long a context as the memory allows.

A model whose entry lacks `has_own_defaults` gets the app's defaults, as does a folder that is named by its path.
"""

from collections.abc import Callable

from engine.models.check import inspect_model
from engine.models.entries import Model
from engine.models.folder import stamp_of
from engine.models.memory import Estimate
from engine.models.names import DEFAULT_CONTEXT
from engine.models.traits import Defaults
from engine.providers.devices import Device
from engine.providers.table import provider_of

_ROOMY_CONTEXTS = (32768, 16384, 8192)
_TIGHT_CONTEXTS = (DEFAULT_CONTEXT, 2048)
_ROOMY_SHARE, _CACHE_SHARE = 0.7, 0.2  # of the budget: what the model may take in all, and what its KV cache may
_chosen: dict[object, Defaults] = {}


def defaults_of(model: Model, device: Device, worker_pid: int | None) -> Defaults:
    """Return a model's own defaults on a device. `worker_pid` is a worker whose memory the model would get.

    The first answer stands for as long as the app runs, because another would mean loading the model again. That first
    time can wake the GPU.
    """
    if not model.entry.has_own_defaults:
        return Defaults()
    if (key := (model.home, stamp_of(model.path), device.key)) not in _chosen:
        inspection = inspect_model(model.present_path_for(device.layout), device.provider)
        if inspection.folder is None or inspection.graph is None:
            return Defaults()
        budget = provider_of(device).budget_bytes(device, worker_pid)
        context = context_within(budget, lambda tokens: inspection.estimate(tokens, device.provider))
        longest = inspection.folder.config.model.context_length
        _chosen.setdefault(key, Defaults(min(context, longest), inspection.folder.traits.sampling))
    return _chosen[key]


def context_within(budget_bytes: int | None, estimate: Callable[[int], Estimate | None]) -> int:
    """Return the longest usual context that leaves room to spare, or else one that merely fits."""
    for context in (*_ROOMY_CONTEXTS, *_TIGHT_CONTEXTS):
        if budget_bytes and (needs := estimate(context)):
            is_roomy = (
                needs.total_bytes <= _ROOMY_SHARE * budget_bytes and needs.cache_bytes <= _CACHE_SHARE * budget_bytes
            )
            if is_roomy or (context in _TIGHT_CONTEXTS and needs.total_bytes <= budget_bytes):
                return context
    return DEFAULT_CONTEXT
