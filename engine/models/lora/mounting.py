"""Prepare the files that a worker needs to run a model with a LoRA adapter, or with last-token logits only."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from engine.base.errors import UserError
from engine.models import last_token
from engine.models.entries import Model
from engine.models.folder import GenaiFolder, open_folder
from engine.models.graph_cache import GraphCache
from engine.models.graph_facts import outline
from engine.models.hazards import require_runnable_from
from engine.models.lora import graft
from engine.models.lora.base_model import Base, open_base, other_base_notice
from engine.models.lora.container import write_container
from engine.models.lora.matrices import Lora, Place
from engine.models.lora.store import AdapterStore
from engine.providers.table import provider_named


@dataclass(frozen=True)
class Mount:
    """The files that a worker loads besides the model's own. The default, with none, runs the model as it is.

    If it names an `adapter` but no `file`, that adapter is built into `graph` as constants.
    """

    adapter: str | None = None
    graph: Path | None = None  # a graph to load in place of the model's own
    weights_folder: Path | None = None  # what the locations of that graph's weights are relative to
    file: Path | None = None  # an .onnx_adapter to activate
    baseline: Path | None = None  # an .onnx_adapter of zeros, for a graph that needs values even with no adapter
    switchable: bool = False  # whether the graph has LoRA inputs, so that adapters can change without a reload
    notices: tuple[str, ...] = ()
    highest_rank: int = 0  # on a GPU, among the adapters that can be switched on


def fitting(store: AdapterStore, base: Base, *, with_ranks: bool = False) -> dict[str, dict[Place, int]]:
    """Return each stored adapter's rank at the projections that it changes, for those that are whole and fit.

    No weight is read. Without `with_ranks` it is quicker, and the ranks are only placeholders.
    """
    ranks = {}
    for name in store.names():
        with contextlib.suppress(UserError, OSError):
            ranks[name] = _ranks(base.fit(store.outline(name, with_ranks=with_ranks or base.has_inputs), name))
    return ranks


def adapters_that_fit(store: AdapterStore, model: Model) -> list[str]:
    """Return the names of the stored adapters that can be used with a model."""
    return list(fitting(store, open_base(open_folder(model.path))))


class Mounter:
    """Makes Mounts, and keeps their files in a cache folder.

    It remembers each Mount, so that switching back to an adapter reads no weights again.
    """

    def __init__(self, store: AdapterStore, cache: Path) -> None:
        self._store, self._cache = store, GraphCache(cache)
        self._mounts: dict[object, tuple[Mount, list[int | None]]] = {}  # each with the sizes of its files

    def mount(
        self,
        model: Model,
        folder: GenaiFolder,
        provider: str,
        name: str | None,
        constants: bool,
        last_logits: bool = False,
    ) -> Mount:
        """Return the Mount that runs a model with the adapter `name`, which is a stored name, a path or None.

        `constants` builds the adapter into the graph, for a runtime that cannot switch adapters. `last_logits` allows a
        graph that computes the logits of the last token only.
        """
        stamps = tuple(self._store.stamp(each) for each in [*self._store.names(), *([name] if name else [])])
        key = (folder.stamp, provider, name, constants, last_logits, stamps)
        known, sizes = self._mounts.get(key, (None, None))
        if known is None or _sizes_of(known) != sizes:
            known = self._make(model, folder, provider, name, constants, last_logits)
            self._mounts[key] = known, _sizes_of(known)
        return known

    def _make(
        self, model: Model, folder: GenaiFolder, provider: str, name: str | None, constants: bool, last_logits: bool
    ) -> Mount:
        mount, graph = self._apply_adapter(model, folder, provider, name, constants)
        adapter_needs_graph = graph is not None
        if last_logits and last_token.applies_to(outline(folder.graph_path)):
            graph = graph or graft.sharing_weights(folder)
            last_token.keep_last_logits(graph)
        if graph is None:
            return mount
        weights_folder = graft.weights_folder(folder)
        try:
            require_runnable_from(folder, weights_folder)
            path = self._cache.keep(graph.SerializeToString(deterministic=True), ".onnx")
        except (UserError, OSError):
            if mount.adapter and adapter_needs_graph:
                raise
            # The model's own graph gives the same reply, so a full disk costs only speed.
            return replace(mount, switchable=False) if adapter_needs_graph else mount
        return replace(mount, graph=path, weights_folder=weights_folder)

    def _apply_adapter(
        self, model: Model, folder: GenaiFolder, provider: str, name: str | None, constants: bool
    ) -> tuple[Mount, onnx.ModelProto | None]:
        """Return a Mount that has no graph yet, and the unsaved graph that it needs, if the model's own will not do."""
        base = open_base(folder)
        adapter = self._store.open(name) if name is not None else None
        fitted = base.fit(adapter.lora, adapter.name) if adapter else {}
        notice = adapter and other_base_notice(adapter.name, adapter.entry.base_model, model.repository)
        notices = (notice,) if notice else ()
        label, tensors = adapter.name if adapter else None, base.tensors(fitted)
        if constants:
            graph = graft.with_constants(folder, base, fitted, tensors) if tensors else None
            return Mount(label, notices=notices), graph
        # Every stored adapter's projections get a branch, so that any of them can be switched on without a reload.
        ranks = [_ranks(fitted), *fitting(self._store, base, with_ranks=provider_named(provider).is_gpu).values()]
        places = sorted({place for each in ranks for place in each})
        graph = None
        if places and not base.has_inputs:
            # Empty defaults cost the CPU next to nothing, but DirectML refuses them.
            default_rank = 0 if provider_named(provider).takes_empty_tensors else 1
            graph = graft.with_inputs(folder, base, places, default_rank)
        file = self._cache.keep(write_container(tensors), ".onnx_adapter") if tensors else None
        baseline = self._cache.keep(write_container(zeros), ".onnx_adapter") if (zeros := base.tensors({})) else None
        switchable = base.has_inputs or graph is not None
        highest = max((rank for each in ranks for rank in each.values()), default=0)
        mount = Mount(label, file=file, baseline=baseline, switchable=switchable, notices=notices, highest_rank=highest)
        return mount, graph


def _ranks(lora: Lora) -> dict[Place, int]:
    return {place: len(pair.b) for place, pair in lora.items()}


def _sizes_of(mount: Mount) -> list[int | None]:
    files = (path for path in (mount.graph, mount.file, mount.baseline) if path)
    return [path.stat().st_size if path.exists() else None for path in files]
