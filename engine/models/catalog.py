"""List the models that the app suggests for download, and estimate whether each fits a device, and its speed there."""

import functools
import tomllib

import msgspec

import resources
from engine.models import memory
from engine.models.abilities import Ability
from engine.models.entries import Model
from engine.models.names import DEFAULT_CONTEXT, STARTER
from engine.providers import usage
from engine.providers.devices import CPU, Device
from engine.providers.table import provider_of

READING_SPEED = 7  # tokens a second
_INT8_SHARE = 0.6  # the size of int8 weights and their scales, as a share of a 16-bit checkpoint's
_FP32_SCALES_GROWTH = 1.08
_ROOM_TO_RECOMMEND = 0.9  # the share of the memory budget that a recommended model may fill
# Each token reads all the weights that it uses, so a reply's speed follows the memory's. These are cautious figures,
# in bytes a second.
_BANDWIDTHS = {"discrete": 100e9, "integrated": 25e9, "software": 1e9}
_BANDWIDTH_OF_RAM, _BANDWIDTH_OF_A_CORE = 25e9, 5e9


class _Listed(msgspec.Struct, forbid_unknown_fields=True):
    """A model as resources/catalog.toml describes it. Each source is an address and a size in bytes."""

    name: str
    about: str
    licence: str
    shape: tuple[int, int, int, int, int]
    context: int
    abilities: list[Ability] = []
    variants: dict[str, tuple[str, int]] = {}
    checkpoint: tuple[str, int] | None = None
    gguf: tuple[str, int] | None = None
    growth: float = 1.15  # the size of a GGUF file's weights on a GPU, as a multiple of the file's
    active_share: float = 1.0  # of the weights that a token uses; below 1, the model is a mixture of experts
    is_direct_only: bool = False
    is_older: bool = False


class Offer(msgspec.Struct, frozen=True):
    """A model of the catalog as it applies to one device: what to download, and how much memory it needs."""

    name: str
    about: str
    licence: str
    address: str
    download_bytes: int
    needs_bytes: int
    fits: bool | None  # None where the budget is not known
    abilities: list[Ability]
    is_fast_enough: bool  # it is expected to answer at READING_SPEED or more
    is_older: bool  # newer models of its size do better, so it is never recommended

    def is_among(self, models: list[Model]) -> bool:
        """Return whether one of these models was downloaded from this offer's address."""
        repository, _, quantisation = self.address.partition(":")
        entries = (model.entry for model in models if model.repository == repository or not quantisation)
        return any(entry.quantisation == quantisation or entry.source == self.address for entry in entries)


@functools.cache
def _listed() -> list[_Listed]:
    return msgspec.convert(tomllib.loads(resources.read_text("catalog.toml"))["model"], list[_Listed])


def offers(device: Device, context: int | None, budget_bytes: int | None) -> list[Offer]:
    """Return the catalog's models that a device's provider can run, the most capable first."""
    provider, found = provider_of(device), []
    bandwidth = _BANDWIDTHS.get(device.kind) or min(_BANDWIDTH_OF_RAM, _BANDWIDTH_OF_A_CORE * usage.inference_threads())
    for model in _listed():
        variant = model.variants.get(CPU if provider.runs_cpu_graphs else provider.name)
        source = model.gguf or model.checkpoint or variant
        if source and (provider.runs_experts or model.active_share == 1):
            address, size = source
            growth = model.growth * (1 if provider.layout.half else _FP32_SCALES_GROWTH)
            weights_bytes = int(size * (growth if model.gguf else _INT8_SHARE if model.checkpoint else 1))
            shape = memory.Shape(*model.shape, is_direct_only=model.is_direct_only)
            length = min(context or DEFAULT_CONTEXT, model.context)
            needs = memory.estimate(weights_bytes, shape, length, provider.name).total_bytes
            fits = needs <= budget_bytes if budget_bytes else None
            is_fast = bandwidth / (weights_bytes * model.active_share) >= READING_SPEED
            about = model.name, model.about, model.licence, address, size
            found.append(Offer(*about, needs, fits, model.abilities, is_fast, model.is_older))
    return found


def recommended(device: Device, budget_bytes: int | None) -> Offer | None:
    """Return the most capable model that fits with room to spare, and answers at reading speed. There may be none."""
    roomy = offers(device, None, int((budget_bytes or 0) * _ROOM_TO_RECOMMEND))
    return next((offer for offer in roomy if offer.fits and offer.is_fast_enough and not offer.is_older), None)


def able_to_see(device: Device, budget_bytes: int | None) -> Offer | None:
    """Return the smallest model with vision that does not exceed the budget. There may be none."""
    fitting = (offer for offer in offers(device, None, budget_bytes) if offer.fits is not False)
    seeing = (offer for offer in fitting if "vision" in offer.abilities)
    return min(seeing, key=lambda offer: offer.download_bytes, default=None)


def step_up(device: Device, budget_bytes: int | None, library: list[Model]) -> Offer | None:
    """Return a stronger model that suits the device, for a user whose only chat model is the starter."""
    chat_models = [model.entry.source for model in library if not model.entry.is_encoder]
    best = recommended(device, budget_bytes) if chat_models == [STARTER] else None
    return best if best and best.address != STARTER else None
