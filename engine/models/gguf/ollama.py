"""Read Ollama's store, in which a manifest names each model and its files, the blobs, are named by their hashes."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.files import read_json

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


@dataclass(frozen=True)
class OllamaModel:
    name: str
    blob: Path
    projector: Path | None
    parameters: Path | None  # a JSON file of sampling settings


def models_in_store(store: Path) -> Iterator[OllamaModel]:
    """Yield the GGUF models in a store. A cloud model has none, and a manifest that cannot be read is passed over."""
    for path in sorted(store.glob("manifests/*/*/*/*")):
        with contextlib.suppress(UserError, OSError):
            blobs = {
                layer.media_type.removeprefix("application/vnd.ollama.image."): store / "blobs" / f"sha256-{match[1]}"
                for layer in read_json(path, _Manifest).layers or []
                if (match := _DIGEST.fullmatch(layer.digest))
            }
            if "model" in blobs:
                name = f"{path.parent.name}-{path.name}".removesuffix("-latest")
                yield OllamaModel(name, blobs["model"], blobs.get("projector"), blobs.get("params"))


def model_at(path: Path) -> OllamaModel | None:
    """Return the model whose weights are the blob `path`, or None if that file is in no store."""
    models = models_in_store(path.parent.parent) if _DIGEST.fullmatch(path.name) else ()
    return next((model for model in models if model.blob == path), None)
