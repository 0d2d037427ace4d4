"""Read the checkpoint of an embedding model of BERT's kind, as sentence-transformers saves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from engine.base.files import read_json
from engine.models.confinement import require_inside
from engine.models.convert.config import Count, Length, Share, UnsupportedFeatureError, Width
from engine.models.convert.sources.checkpoint import read_tensors
from engine.models.convert.sources.source import explained
from engine.models.convert.tensor import Tensors
from engine.models.names import POOLING_NAME

_MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS: dict[str, Literal["mean", "first"]] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",  # which differs only in the vector's length
    "cls": "first",
    "cls_token": "first",
}


class EncoderConfig(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Length
    type_vocab_size: Count = 2
    layer_norm_eps: Share = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    architectures: list[str] = []

    @property
    def first_position(self) -> int:
        """RoBERTa's table of positions begins with two rows that belong to padding."""
        return 0 if self.model_type == "bert" else 2

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.first_position


class _Module(msgspec.Struct):
    type: str
    path: str = ""


@dataclass(frozen=True)
class Encoder:
    """An embedding model as the converter sees it. Its tensors are named as in BertModel."""

    config: EncoderConfig
    tensors: Tensors
    pooling: Literal["mean", "first"]


def is_encoder(document: dict[str, Any]) -> bool:
    """Return whether a config.json is that of a model of BERT's kind."""
    return document.get("model_type") in _MODEL_TYPES


def read_encoder_config(document: dict[str, Any], model: object, *, has_modules: bool) -> EncoderConfig:
    """Raise a UserError that names `model`, unless it is an embedding model whose layers the converter knows."""
    with explained(model, is_gguf=False):
        config = msgspec.convert(document, EncoderConfig)
        if heads := [name for name in config.architectures if "For" in name and not has_modules]:
            raise UnsupportedFeatureError(f"it is a {heads[0]}, which neither chats nor makes embeddings")
        if config.hidden_act != "gelu":
            raise UnsupportedFeatureError(f"its activation is {config.hidden_act}")
        if config.position_embedding_type != "absolute":
            raise UnsupportedFeatureError(f"its positions are of the kind {config.position_embedding_type}")
        if config.hidden_size % config.num_attention_heads or config.context_length < 2:
            raise UnsupportedFeatureError("its sizes do not fit together")
    return config


def open_encoder(folder: Path) -> Encoder | None:
    """Return the embedding model in a checkpoint's folder, or None if that holds another kind of model."""
    if not (folder / "config.json").is_file():
        return None
    require_inside(folder, ["config.json"])
    if not is_encoder(document := read_json(folder / "config.json", dict[str, Any])):
        return None
    stored, has_modules = read_tensors(folder), (folder / "modules.json").is_file()
    config = read_encoder_config(document, folder, has_modules=has_modules)
    tensors = {name.removeprefix("bert.").removeprefix("roberta."): tensor for name, tensor in stored.items()}
    with explained(folder, is_gguf=False):
        return Encoder(config, tensors, _pooling(folder) if has_modules else "mean")


def _pooling(folder: Path) -> Literal["mean", "first"]:
    paths = {each.type.rpartition(".")[2]: each.path for each in read_json(folder / "modules.json", list[_Module])}
    if strange := next((name for name in paths if name not in _MODULES), None):
        raise UnsupportedFeatureError(f"it has a module of the kind {strange}")
    if "Pooling" not in paths:
        raise UnsupportedFeatureError("it has no module for pooling")
    name = POOLING_NAME if (folder / POOLING_NAME).exists() else f"{paths['Pooling']}/config.json"
    require_inside(folder, [name])
    settings = read_json(folder / name, dict[str, Any])
    flags = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if "_mode_" in key and is_on]
    if (mode := str(settings.get("pooling_mode") or " and ".join(flags))) not in _POOLINGS:
        raise UnsupportedFeatureError(f"its pooling is {mode or 'not stated'}")
    return _POOLINGS[mode]
