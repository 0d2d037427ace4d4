"""Prepare the files with which a worker runs a model under an adapter."""

import contextlib
import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from engine.base.errors import UserError
from engine.base.files import replacing
from engine.models import last_token
from engine.models.folder import GenaiFolder
from engine.models.graph_facts import load_graph, outline
from engine.models.library import Model
from engine.models.lora import graft
from engine.models.lora.base_model import Base, open_base, require_same_base
from engine.models.lora.container import write_container
from engine.models.lora.matrices import Lora
from engine.models.lora.store import AdapterStore, LoraAdapter
from engine.providers.table import provider_named

_CACHED_FILES = 24


@dataclass(frozen=True)
class Mount:
    """With `graph` and no `file`, an adapter is in the graph as constants."""

    adapter: str | None = None
    graph: Path | None = None  # stands in for the model's own
    weights_folder: Path | None = None  # what that graph's tensors are relative to
    file: Path | None = None  # an .onnx_adapter to activate
    baseline: Path | None = None  # the same for no adapter, where the graph needs one
    switchable: bool = False


def fit(adapter: LoraAdapter, model: Model, base: Base) -> Lora:
    require_same_base(adapter.name, adapter.entry.base_model, model.repository)
    return base.fit(adapter.lora, adapter.name)


def fitting(store: AdapterStore, model: Model, base: Base) -> dict[str, Lora]:
    fitted = {}
    for name in store.names():
        with contextlib.suppress(UserError):
            fitted[name] = fit(store.open(name), model, base)
    return fitted


class Mounter:
    """Remembers its work, so that a switch back and forth reads nothing."""

    def __init__(self, store: AdapterStore, cache: Path) -> None:
        self._store, self._cache = store, cache
        self._mounts: dict[object, Mount] = {}

    def mount(
        self,
        model: Model,
        folder: GenaiFolder,
        provider: str,
        name: str | None,
        constants: bool,
        last_logits: bool = False,
    ) -> Mount:
        """`last_logits` allows a graph that computes no others."""
        stamps = tuple(self._store.stamp(each) for each in [*self._store.names(), *([name] if name else [])])
        key = (folder.stamp, provider, name, constants, last_logits, stamps)
        known = self._mounts.get(key)
        if known is None or not all(path.exists() for path in (known.graph, known.file) if path):
            known = self._make(model, folder, provider, name, constants)
            if last_logits and last_token.applies_to(outline(folder.graph_path)):
                with contextlib.suppress(OSError):  # a full disk costs only speed
                    known = self._with_last_logits(known, folder)
            self._mounts[key] = known
        return known

    def _with_last_logits(self, mount: Mount, folder: GenaiFolder) -> Mount:
        graph = load_graph(mount.graph) if mount.graph else graft.sharing_weights(folder)
        last_token.keep_last_logits(graph)
        path, weights_folder = self._keep_graph(graph, folder)
        return replace(mount, graph=path, weights_folder=weights_folder)

    def _make(self, model: Model, folder: GenaiFolder, provider: str, name: str | None, constants: bool) -> Mount:
        base = open_base(folder)
        adapter = self._store.open(name) if name is not None else None
        fitted = fit(adapter, model, base) if adapter else {}
        label, tensors = adapter.name if adapter else None, base.tensors(fitted)
        if constants:
            graph = graft.with_constants(folder, base, fitted, tensors) if tensors else None
            return Mount(label, *self._keep_graph(graph, folder))
        # Every stored adapter's projections get a branch, so that any of them can be switched on without a reload.
        places = sorted({place for lora in (fitted, *fitting(self._store, model, base).values()) for place in lora})
        graph = None
        if places and not base.has_inputs:
            # Empty defaults cost the CPU next to nothing, but DirectML refuses them.
            graph = graft.with_inputs(
                folder, base, places, default_rank=0 if provider_named(provider).takes_empty_tensors else 1
            )
        file = self._keep(write_container(tensors), ".onnx_adapter") if tensors else None
        baseline = self._keep(write_container(zeros), ".onnx_adapter") if (zeros := base.tensors({})) else None
        return Mount(label, *self._keep_graph(graph, folder), file, baseline, base.has_inputs or graph is not None)

    def _keep_graph(self, graph: onnx.ModelProto | None, folder: GenaiFolder) -> tuple[Path | None, Path | None]:
        if graph is None:
            return None, None
        return self._keep(graph.SerializeToString(deterministic=True), ".onnx"), graft.weights_folder(folder)

    def _keep(self, content: bytes, suffix: str) -> Path:
        """Named by its content, so that an unchanged graph does not cause a reload."""
        path = self._cache / (hashlib.sha256(content).hexdigest()[:24] + suffix)
        if not path.exists():
            with replacing(path) as scratch:
                scratch.write_bytes(content)
        with contextlib.suppress(OSError):  # in use by another worker
            os.utime(path)
            for old in sorted(self._cache.glob("*.onnx*"), key=lambda file: file.stat().st_mtime)[:-_CACHED_FILES]:
                old.unlink()
        return path
