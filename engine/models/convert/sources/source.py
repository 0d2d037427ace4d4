"""A model as the converter sees it, whichever kind of file it came from."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from engine.base.errors import UserError
from engine.models.confinement import shown
from engine.models.convert.config import UnsupportedFeatureError
from engine.models.convert.description import Attention, Decoder, DeltaNet, GatedMlp, Layer
from engine.models.convert.families import FAMILIES
from engine.models.convert.families.family import Family
from engine.models.convert.sources.vision import Vision
from engine.models.convert.tensor import MismatchError, Tensors, split
from engine.models.traits import Sampling


class UnsupportedModelError(UserError):
    """The converter cannot build this model. The message says why, and how else to get a version that runs."""

    def __init__(self, what: str, model: object, *, is_gguf: bool = False) -> None:
        builder = (
            "Use a ready ONNX version, or build one with the runtime's own builder, which needs Python and PyTorch: "
            f"python -m onnxruntime_genai.models.builder -m {model} -o OUT -p int4 -e dml (or -e cpu)"
        )
        step = "Choose another model: 'dmlchat models search' says which files run." if is_gguf else builder
        titles = ", ".join(family.title for family in FAMILIES)
        super().__init__(
            f"DML Chat cannot convert {model if is_gguf else 'this model'}: {what}. It converts {titles}, "
            f"and for embeddings BERT and RoBERTa from safetensors. {step}"
        )


@dataclass(frozen=True, kw_only=True)
class Source:
    """A model's description, tensors and tokenizer. Making one reads no weights, so it costs little."""

    name: str  # its path or its address, for messages
    family: Family
    decoder: Decoder
    tensors: Tensors
    vision: Vision | None
    is_gguf: bool
    is_embedder: bool
    start_token: Any
    search: dict[str, Any]  # the checkpoint's own sampling settings, for genai_config.json
    sampling: Sampling
    write_tokenizer: Callable[[Path], Any]  # into a model's folder; it returns the end token, or a list of them

    @property
    def is_ordinary(self) -> bool:
        """Whether it becomes a folder that GenAI can run, too."""
        return self.decoder.is_ordinary and not self.vision

    @property
    def keeps_first_layout(self) -> bool:
        """Whether it is a checkpoint that must convert as it always has: see `Family.keeps_first_layout`."""
        return self.family.keeps_first_layout and not self.is_gguf


@contextlib.contextmanager
def explained(name: object, *, is_gguf: bool) -> Iterator[None]:
    """Turn what is wrong with a model's settings or tensors into a UserError that names the model."""
    try:
        yield
    except UnsupportedFeatureError as error:
        raise UnsupportedModelError(shown(str(error)), name, is_gguf=is_gguf) from error
    except msgspec.ValidationError as error:
        raise UserError(f"The settings of {name} are not valid ({shown(str(error))}). Download it again.") from error
    except MismatchError as error:
        step = (
            "It is damaged, or in another program's dialect, as some of Ollama's files are. Get it from Hugging Face."
            if is_gguf
            else "Download the model again, with all of its model*.safetensors files."
        )
        raise UserError(f"{name} cannot be converted: {shown(str(error))}. {step}") from error


def split_fused(decoder: Decoder, tensors: Tensors) -> None:
    """Separate the projections that a file has joined into one matrix."""
    for index, layer in enumerate(decoder.layers):
        stem, mixer = f"model.layers.{index}", layer.mixer
        if isinstance(mixer, Attention):
            q, kv = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            split(tensors, f"{stem}.self_attn", "qkv_proj", {"q_proj": q, "k_proj": kv, "v_proj": kv})
        elif isinstance(mixer, DeltaNet):
            z, heads = mixer.value_heads * mixer.value_size, mixer.value_heads
            qkv = 2 * mixer.key_heads * mixer.key_size + z
            split(tensors, f"{stem}.linear_attn", "in_proj_qkvz", {"in_proj_qkv": qkv, "in_proj_z": z})
            split(tensors, f"{stem}.linear_attn", "in_proj_ba", {"in_proj_b": heads, "in_proj_a": heads})
        if isinstance(layer.mlp, GatedMlp):
            split(tensors, f"{stem}.mlp", "gate_up_proj", dict.fromkeys(("gate_proj", "up_proj"), layer.mlp.width))


def for_text_only(decoder: Decoder) -> Decoder:
    """Return a decoder without the features that only images use, which would cost time for nothing."""

    def plain(layer: Layer) -> Layer:
        if not isinstance(mixer := layer.mixer, Attention):
            return layer
        rotary = mixer.rotary and replace(mixer.rotary, has_axes=False)
        return replace(layer, mixer=replace(mixer, rotary=rotary, sees_whole_image=False))

    return replace(decoder, layers=[plain(layer) for layer in decoder.layers])


def sampling_from(settings: dict[str, Any], base: Sampling) -> Sampling:
    """Return `base` with those of a file's recommended settings that are valid."""
    for name in Sampling.__struct_fields__:
        if isinstance(value := settings.get(name), int | float):
            with contextlib.suppress(msgspec.ValidationError):
                valid = getattr(msgspec.convert({name: round(value, 6)}, Sampling), name)
                base = msgspec.structs.replace(base, **{name: valid})
    return base
