"""List the models that the app suggests for download, and estimate whether each fits a device's memory."""

import functools
import tomllib

import msgspec

import resources
from engine.models import memory
from engine.models.names import DEFAULT_CONTEXT
from engine.providers.devices import CPU
from engine.providers.table import provider_named

_INT8_SHARE = 0.6  # the size of int8 weights and their scales, as a share of a 16-bit checkpoint's
_ROOM_TO_RECOMMEND = 0.9  # the share of the memory budget that a recommended model may fill
_LARGEST_FOR_A_CPU_BYTES = 3 * 2**30  # a larger one may fit, but answers too slowly to recommend


class _Listed(msgspec.Struct, forbid_unknown_fields=True):
    """A model as resources/catalog.toml describes it. Each source is an address and a size in bytes."""

    name: str
    about: str
    licence: str
    shape: tuple[int, int, int, int, int]
    context: int
    variants: dict[str, tuple[str, int]] = {}
    checkpoint: tuple[str, int] | None = None


class Offer(msgspec.Struct, frozen=True):
    """A model of the catalog as it applies to one device: what to download, and how much memory it needs."""

    name: str
    about: str
    licence: str
    address: str
    download_bytes: int
    needs_bytes: int
    fits: bool | None  # None where the budget is not known


@functools.cache
def _listed() -> list[_Listed]:
    return msgspec.convert(tomllib.loads(resources.read_text("catalog.toml"))["model"], list[_Listed])


def offers(provider: str, context: int | None, budget_bytes: int | None) -> list[Offer]:
    """Return the catalog's models that `provider` can run, the most capable first."""
    found = []
    for model in _listed():
        if source := model.checkpoint or model.variants.get(
            CPU if provider_named(provider).runs_cpu_graphs else provider
        ):
            address, size = source
            weights_bytes = int(size * _INT8_SHARE) if model.checkpoint else size
            length = min(context or DEFAULT_CONTEXT, model.context)
            needs = memory.estimate(weights_bytes, memory.Shape(*model.shape), length, provider).total_bytes
            fits = needs <= budget_bytes if budget_bytes else None
            found.append(Offer(model.name, model.about, model.licence, address, size, needs, fits))
    return found


def recommended(provider: str, budget_bytes: int | None) -> Offer | None:
    """Return the most capable model that fits with room to spare and, on a CPU, is fast enough. There may be none."""
    roomy = (offer for offer in offers(provider, None, int((budget_bytes or 0) * _ROOM_TO_RECOMMEND)) if offer.fits)
    is_gpu = provider_named(provider).is_gpu
    return next((o for o in roomy if is_gpu or o.download_bytes <= _LARGEST_FOR_A_CPU_BYTES), None)
