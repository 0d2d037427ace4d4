"""Describe a model's vision tower, from its checkpoint or from the projector that goes with a GGUF file."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from engine.models.convert.config import Count, Share, Width
from engine.models.convert.description import Tower
from engine.models.convert.sources import naming
from engine.models.convert.tensor import MismatchError, Tensor, Tensors, split, take
from engine.models.gguf.header import Header
from engine.models.traits import ImageFormat

_CHECKPOINT_STYLES = {"idefics3": "smolvlm", "smolvlm": "smolvlm"} | {n: n for n in ("gemma3", "gemma4", "qwen3_5")}
# For each type of projector, its style and the architecture of the models that it belongs to.
_PROJECTORS = {
    "idefics3": ("smolvlm", "llama"),
    "gemma3": ("gemma3", "gemma3"),
    "gemma4v": ("gemma4", "gemma4"),
    "qwen3vl_merger": ("qwen3_5", "qwen35"),
}
_MOST_TOKENS = 1024  # for one image, where the model would take any number


@dataclass(frozen=True)
class Vision:
    tower: Tower
    tensors: Tensors
    images: ImageFormat


class _Settings(msgspec.Struct, kw_only=True):
    hidden_size: Width = 1152
    num_attention_heads: Count = 16
    head_dim: Count | None = None
    layer_norm_eps: Share = 1e-6
    patch_size: Annotated[int, msgspec.Meta(gt=0, le=64)] = 16
    image_size: Width = 1
    merged: Count | None = None
    mm_tokens_per_image: Width = 256
    longest_edge: Width | None = None
    least_pixels: Width = 65536
    max_soft_tokens: Count = 280


def of_checkpoint(config: dict[str, Any], processor: dict[str, Any], tensors: Tensors) -> Vision | None:
    """Return the tower of a checkpoint, if it has one that we can build. `processor` is its image processor's JSON."""
    style, given = _CHECKPOINT_STYLES.get(str(config.get("model_type"))), config.get("vision_config")
    if not (style and isinstance(given, dict) and (own := naming.of_tower(tensors))):
        return None
    size = processor["size"] if isinstance(processor.get("size"), dict) else {}
    splits = style == "smolvlm" and processor.get("do_image_splitting", True)
    settings = given | {
        "num_attention_heads": given.get("num_heads") or given.get("num_attention_heads"),
        "merged": config.get("scale_factor") or given.get("pooling_kernel_size") or given.get("spatial_merge_size"),
        "mm_tokens_per_image": config.get("mm_tokens_per_image"),
        "longest_edge": size.get("longest_edge", 2048) if splits else None,
        "least_pixels": size.get("shortest_edge"),
        "max_soft_tokens": processor.get("max_soft_tokens"),
    }
    if style == "gemma3" and (gain := own.get(name := "tower.projection_norm.weight")):
        own[name] = gain.changed(lambda values: values + 1)
    return _vision(style, settings, own)


def of_projector(header: Header, tensors: Tensors, architecture: str, width: int) -> Vision | None:
    """Return the tower in a projector, or None if it is not one for a model of this architecture and width."""
    keys = {key.removeprefix("clip.").removeprefix("vision."): value for key, value in header.metadata.items()}
    style, owner = _PROJECTORS.get(str(keys.get("projector_type")), (None, None))
    if not style or (owner, width) != (architecture, keys.get("projection_dim")):
        return None
    settings = {
        "hidden_size": keys.get("embedding_length"),
        "num_attention_heads": keys.get("attention.head_count"),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "patch_size": keys.get("patch_size"),
        "image_size": keys.get("image_size"),
        "merged": keys.get("projector.scale_factor") or keys.get("spatial_merge_size") or {"gemma3": 4}.get(style),
        "longest_edge": keys.get("preproc_image_size", 2048) if style == "smolvlm" else None,
    }
    return _vision(style, settings, naming.of_tower(tensors))


def _vision(style: str, given: dict[str, Any], tensors: Tensors) -> Vision:
    settings = msgspec.convert({key: value for key, value in given.items() if value is not None}, _Settings)
    width, patch = settings.hidden_size, settings.patch_size
    layers = next(index for index in range(len(tensors) + 1) if f"tower.layers.{index}.norm1.weight" not in tensors)
    for stem in (f"tower.layers.{index}" for index in range(layers)):
        split(tensors, stem, "qkv", dict.fromkeys("qkv", width))
        if _needed(tensors, f"{stem}.up.weight").shape[-1] != width:  # early projectors have the two names swapped
            for suffix in "weight", "bias":
                up, down = (_needed(tensors, f"{stem}.{module}.{suffix}") for module in ("up", "down"))
                tensors[f"{stem}.up.{suffix}"], tensors[f"{stem}.down.{suffix}"] = down, up
    tensors["tower.patches.weight"] = _by_pixel(tensors, width, patch)
    if style == "gemma3":
        stored = _needed(tensors, "tower.projection.weight")
        tensors["tower.projection.weight"] = stored.changed(np.transpose, stored.shape[::-1])
    table = _needed(tensors, "tower.positions.weight")
    tensors["tower.positions.weight"] = replace(table, shape=(table.height, table.shape[-1]))
    side = table.height // 2 if style == "gemma4" else math.isqrt(table.height)
    usual_merged = {"gemma3": side // math.isqrt(settings.mm_tokens_per_image), "gemma4": 3}.get(style, 2)
    merged = settings.merged or usual_merged
    token_pixels = max(1, patch * merged) ** 2
    images = {"style": style, "patch": patch, "merged": merged, "positions": side} | {
        "tile": max(settings.image_size, side * patch) if style in ("smolvlm", "gemma3") else patch,
        "longest_edge": settings.longest_edge,
        "least_tokens": max(1, min(settings.least_pixels // token_pixels, _MOST_TOKENS)),
        "most_tokens": settings.max_soft_tokens if style == "gemma4" else _MOST_TOKENS,
    }
    tower = Tower(
        width=width,
        mlp_width=_needed(tensors, "tower.layers.0.up.weight").shape[0],
        layers=layers,
        heads=settings.num_attention_heads,
        head_size=settings.head_dim or width // settings.num_attention_heads,
        epsilon=settings.layer_norm_eps,
        patch=patch,
        merged=merged,
        positions=table.height,
        is_gemma4=style == "gemma4",
        rotates=style in ("gemma4", "qwen3_5"),
        averages=style in ("gemma3", "gemma4"),
    )
    return Vision(tower, tensors, msgspec.convert(images, ImageFormat))


def _by_pixel(tensors: Tensors, width: int, patch: int) -> Tensor:
    """Return the weights of a patch as a matrix for its pixels, row by row, each with its red, green and blue.

    A tower that can also read videos has weights for two frames. It gets an image twice, so those are added up.
    """
    stored = _needed(tensors, name := "tower.patches.weight")
    if len(stored.shape) == 2:
        return stored
    frames = stored.shape[2] if len(stored.shape) == 5 else 1
    first, second = take(tensors, name, width, 3, frames, patch, patch), "tower.patches.second_frame"
    others = [take(tensors, second, *first.shape)] if second in tensors else []
    return first.changed(
        lambda values: (values + sum(each.values() for each in others)).sum(2).transpose(0, 2, 3, 1),
        (width, patch * patch * 3),
    )


def _needed(tensors: Tensors, name: str) -> Tensor:
    if name not in tensors:
        raise MismatchError(f"its vision tower lacks the tensor {name}")
    return tensors[name]
