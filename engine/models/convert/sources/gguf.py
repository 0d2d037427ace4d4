"""Read a model from GGUF files: translate their keys into a checkpoint's settings, and their tensors into its order."""

import array
import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.models.convert.config import FULL, SLIDING, Config, UnsupportedFeatureError
from engine.models.convert.description import Attention, Decoder
from engine.models.convert.families import FAMILIES
from engine.models.convert.families.family import Family, Keys
from engine.models.convert.sources import naming, source, vision
from engine.models.convert.sources.gguf_tokenizer import GgufTokenizer
from engine.models.convert.sources.source import Source, UnsupportedModelError
from engine.models.convert.tensor import MismatchError, Tensor, Tensors, stored_tensor, take
from engine.models.gguf import files, ollama
from engine.models.gguf.header import Header, read_file_header

_MOST_LAYERS = 1024
_SETTINGS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_ROPE = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale": "rope.scaling.yarn_log_multiplier",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "mrope_section": "rope.dimension_sections",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "repeat_penalty": "repetition_penalty"}


def open_gguf(path: Path) -> Source:
    """Open the model that a file, or any of its parts, holds. A projector beside it that fits gives it vision."""
    headers, parameters = [read_file_header(part) for part in files.parts_of(path)], dict[str, Any]()
    projectors = []
    for candidate in files.projectors_for(path):
        with contextlib.suppress(UserError, OSError):  # it may be another model's, or still be downloading
            projectors.append(read_file_header(candidate))
    if (blob := ollama.model_at(path)) and blob.parameters:
        with contextlib.suppress(UserError, OSError):
            parameters = read_json(blob.parameters, dict[str, Any])
    return gguf_source(headers, projectors, parameters)


def family_of(header: Header) -> Family:
    """Return a file's family, or raise a UserError. It is enough to have read the header briefly."""
    if header.is_projector:
        raise UserError(f"{header.name} is only a model's vision tower. Add the model, with this file in its folder.")
    for family in (each for each in FAMILIES if header.architecture in each.gguf_architectures):
        if header.metadata.get("general.type") == "adapter":
            raise UserError(f"{header.name} is a LoRA adapter, and not a model. Add its PEFT version as an adapter.")
        return family
    raise UnsupportedModelError(f"its architecture is {header.architecture or 'not stated'}", header.name, is_gguf=True)


def gguf_source(parts: list[Header], projectors: Iterable[Header], parameters: dict[str, Any] | None = None) -> Source:
    """Return the Source for the headers of a model's parts. `parameters` are further sampling settings."""
    header, stored = parts[0], {name: tensor for part in parts for name, tensor in _tensors_of(part).items()}
    family = family_of(header)
    if isinstance(count := header.metadata.get("split.count"), int) and count > len(parts):
        raise UserError(f"{header.name} is one of {count} parts. Give all of them their original names, in one folder.")
    with source.explained(header.name, is_gguf=True):
        keys = _keys(header, stored)
        config = _config(family, keys, stored)
        tensors = naming.of_decoder(_without_extra_layers(stored, keys), naming.GGUF_NAMES | family.gguf_names)
        decoder = family.describe(config, tensors)
        source.split_fused(decoder, tensors)
        if family.interleaves_rotary:
            _restore_rotary_halves(decoder, tensors)
        templates = [family.template, *(each.template for each in FAMILIES)]
        tokenizer = GgufTokenizer(header.name, header.metadata, templates)
        if tokenizer.size > decoder.vocabulary:
            raise MismatchError(f"it has {tokenizer.size:,} tokens, but embeddings for {decoder.vocabulary:,}")
        towers = (
            vision.of_projector(each, _tensors_of(each), header.architecture, decoder.width) for each in projectors
        )
        tower = next(filter(None, towers), None)
    own = {
        key.removeprefix("general.sampling."): value for key, value in header.metadata.items() if ".sampling." in key
    }
    recommended = {_SAMPLING.get(key, key): value for key, value in (own | (parameters or {})).items()}
    return Source(
        name=header.name,
        family=family,
        decoder=decoder if tower else source.for_text_only(decoder),
        tensors=tensors,
        vision=tower,
        is_gguf=True,
        is_embedder=bool(keys.get("pooling_type")),
        start_token=tokenizer.start_token,
        search={},
        sampling=source.sampling_from(recommended, family.sampling),
        write_tokenizer=tokenizer.write,
    )


def _tensors_of(header: Header) -> Tensors:
    return {name: stored_tensor(Path(header.name), placed) for name, placed in header.tensors.items()}


def _keys(header: Header, tensors: Tensors) -> Keys:
    own = {
        key.partition(".")[2]: value[:_MOST_LAYERS].tolist() if isinstance(value, array.array) else value
        for key, value in header.metadata.items()
        if key.startswith(f"{header.architecture}.")
    }
    if any(isinstance(value, str) for key, value in own.items() if key.endswith(("count", "length"))):
        raise MismatchError("one of its dimensions is not a number")
    return own | {"tensors": tensors}


def _config(family: Family, keys: Keys, tensors: Tensors) -> Config:
    if "token_embd.weight" not in tensors:
        raise MismatchError("it lacks the tensor token_embd.weight")
    if keys.get("attention.causal") is False:
        raise UnsupportedFeatureError("it is an encoder, which makes embeddings and cannot write")
    if keys.get("expert_count") and "num_local_experts" not in family.config.__struct_fields__:
        raise UnsupportedFeatureError(f"it is a {family.title} with experts")
    try:
        settings = _common_settings(keys, tensors) | family.gguf_settings(keys)
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise MismatchError(f"one of its keys is missing or wrong ({error})") from error
    settings["rope_scaling"] |= settings.pop("rope", {})
    return msgspec.convert({key: value for key, value in settings.items() if value is not None}, family.config)


def _common_settings(keys: Keys, tensors: Tensors) -> dict[str, Any]:
    """Return the settings that files of all families state alike. Some can be a list, with a value for each layer."""
    settings = {ours: keys.get(theirs) for ours, theirs in _SETTINGS.items()}
    rope = {ours: keys[theirs] for ours, theirs in _ROPE.items() if theirs in keys}
    rope["rope_type"] = "default" if keys.get("rope.scaling.type", "none") == "none" else keys["rope.scaling.type"]
    rope["attention_factor"] = keys.get("rope.scaling.yarn_attn_factor", keys.get("rope.scaling.attn_factor"))
    head_size = settings["head_dim"] or keys["embedding_length"] // keys["attention.head_count"]
    kv_heads, width = keys.get("attention.head_count_kv"), keys.get("feed_forward_length")
    slides = keys.get("attention.sliding_window_pattern")
    return settings | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,
        "intermediate_size": width[0] if isinstance(width, list) else width,
        "layer_types": [SLIDING if each else FULL for each in slides] if isinstance(slides, list) else None,
        "partial_rotary_factor": keys.get("rope.dimension_count", head_size) / head_size,
        "rope_scaling": rope,
    }


def _without_extra_layers(tensors: Tensors, keys: Keys) -> Tensors:
    """Leave out the last layers if they only predict further tokens."""
    extra = range(keys["block_count"] - min(keys.get("nextn_predict_layers", 0), _MOST_LAYERS), keys["block_count"])
    return {name: each for name, each in tensors.items() if not name.startswith(tuple(f"blk.{at}." for at in extra))}


def _restore_rotary_halves(decoder: Decoder, tensors: Tensors) -> None:
    """Put the rows of Q and K into the checkpoint's order, which a LoRA adapter that was trained on it expects."""
    for index, layer in enumerate(decoder.layers):
        if isinstance(attention := layer.mixer, Attention):
            for module, heads in ("q_proj", attention.heads), ("k_proj", attention.kv_heads):
                stem, height = f"model.layers.{index}.self_attn.{module}", heads * attention.head_size
                weight = take(tensors, f"{stem}.weight", height, decoder.width)
                tensors[f"{stem}.weight"] = _in_halves(weight, attention.head_size)
                if f"{stem}.bias" in tensors:
                    tensors[f"{stem}.bias"] = _in_halves(take(tensors, f"{stem}.bias", height, 1), attention.head_size)


def _in_halves(matrix: Tensor, head_size: int) -> Tensor:
    half = head_size // 2
    return matrix.picked(
        matrix.height, lambda rows: rows - rows % head_size + rows % half * 2 + rows % head_size // half
    )
