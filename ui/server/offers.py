"""The models that the server offers: each model of the library, alone or with a LoRA adapter as MODEL+ADAPTER.

A request's name is only ever compared with these. It is never taken for a path or for something to download.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine import models
from engine.base import UserError
from engine.service import Service
from ui.server.errors import ApiError


@dataclass(frozen=True)
class Offer:
    model: models.Model
    adapter: str | None = None

    @property
    def name(self) -> str:
        """A folder that the server was started with goes by its last part."""
        return "+".join(filter(None, [Path(self.model.name).name, self.adapter]))

    @property
    def embeds(self) -> bool:
        return self.model.entry.is_encoder


@dataclass(frozen=True)
class Details:
    """What the dialects say of an offer when they list it."""

    offer: Offer
    context: int | None  # None if the model's files cannot be read
    abilities: Sequence[str]
    size_bytes: int
    created_at: float


def all_offers(service: Service, usual: str | None) -> list[Offer]:
    """Return every offer. `usual` is the model that the server was started with, which may be a folder."""
    offers, has_adapters = list[Offer](), bool(service.adapters.names())
    for model in _models(service, usual):
        offers.append(Offer(model))
        if has_adapters and not model.entry.is_encoder:
            with contextlib.suppress(UserError, OSError):  # a request for it says what is wrong
                offers += [Offer(model, name) for name in models.adapters_that_fit(service.adapters, model)]
    return offers


def find_offer(service: Service, wanted: str | None, usual: str | None) -> Offer:
    """Return the offer that a request names, or the `usual` model if it names none."""
    known = _models(service, usual)
    names = {
        name.casefold(): model
        for model in reversed(known)
        for name in filter(None, (model.entry.source, Offer(model).name, model.name))
    } | {model.name.casefold(): model for model in known}
    adapters = {name.casefold(): name for name in service.adapters.names()}
    for model, adapter in _readings((wanted or usual or "")[:500].casefold().removesuffix(":latest")):
        if model in names and (adapter is None or adapter in adapters):
            return Offer(names[model], adapter and adapters[adapter])
    listed = ", ".join(Offer(model).name for model in known)
    step = f"This server has: {listed}." if known else "There is no model yet. Get one with 'dmlchat models pull'."
    step += f" Its adapters, to name as MODEL+ADAPTER, are: {', '.join(adapters.values())}." if adapters else ""
    if not wanted:
        raise ApiError(400, f"The request names no model. {step}", "missing_required_parameter", "model")
    raise ApiError(404, f"The model '{wanted[:100]}' was not found. {step}", "model_not_found", "model")


def _models(service: Service, usual: str | None) -> list[models.Model]:
    known = service.library.models()
    if usual and usual not in (model.name for model in known):
        with contextlib.suppress(UserError):
            known.append(service.library.find(usual))
    return known


def _readings(name: str) -> Iterator[tuple[str, str | None]]:
    """Yield each way to read a name as a model and an adapter, since their own names may have a plus sign too."""
    yield name, None
    yield from ((name[:at], name[at + 1 :]) for at in reversed(range(len(name))) if name[at] == "+")
