"""Qwen3 with experts."""

from dataclasses import replace

import numpy as np

from engine.models.convert.config import Count, Width
from engine.models.convert.description import Decoder, Experts, Layer
from engine.models.convert.families import qwen2, qwen3
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors, joined, take


class MoeConfig(qwen2.QwenConfig, kw_only=True):
    num_experts: Count = 128
    num_local_experts: Count | None = None  # another spelling
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def describe(config: MoeConfig, tensors: Tensors) -> Decoder:
    decoder = qwen2.describe(config, tensors, norms_qk=True)
    experts = Experts(
        count=config.num_local_experts or config.num_experts,
        used=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalises=config.norm_topk_prob,
    )
    for index, layer in enumerate(decoder.layers):
        if index not in (config.mlp_only_layers or []) and (index + 1) % config.decoder_sparse_step == 0:
            decoder.layers[index] = Layer(layer.mixer, experts)
    return decoder


def arrange_checkpoint(decoder: Decoder, tensors: Tensors) -> None:
    """Stack the experts, which the checkpoint has one by one."""
    for index, layer in enumerate(decoder.layers):
        if isinstance(experts := layer.mlp, Experts):
            stem, up = f"model.layers.{index}.mlp.experts", (experts.width, decoder.width)
            for module, shape in ("gate_proj", up), ("up_proj", up), ("down_proj", up[::-1]):
                parts = [take(tensors, f"{stem}.{each}.{module}.weight", *shape) for each in range(experts.count)]
                stacked = joined(parts, experts.count * shape[0], lambda rows, size=shape[0]: np.divmod(rows, size))  # type: ignore[misc]
                tensors[f"{stem}.{module}.weight"] = replace(stacked, shape=(experts.count, *shape))


FAMILY = Family(
    title="Qwen3 with experts",
    model_types=("qwen3_moe",),
    gguf_architectures=("qwen3moe",),
    describe=describe,
    config=MoeConfig,
    checkpoint_names={"mlp.gate": "mlp.router"},
    arrange_checkpoint=arrange_checkpoint,
    gguf_settings=lambda keys: {"moe_intermediate_size": keys["expert_feed_forward_length"], "norm_topk_prob": True},
    sampling=qwen3.FAMILY.sampling,
)
