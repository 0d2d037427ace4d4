"""gpt-oss: experts with a clamped activation, attention sinks, and a sliding window in every other layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.models.convert.config import FULL, SLIDING, Config, Count, Factor, Share, Theta
from engine.models.convert.description import Decoder, Experts, Layer
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Rows, Tensor, Tensors, joined, take
from engine.models.traits import Sampling

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


class OssConfig(Config, kw_only=True):
    rms_norm_eps: Share = 1e-5
    rope_theta: Theta = 150000.0
    num_local_experts: Count
    num_experts_per_tok: Count = 4
    swiglu_limit: Factor = 7.0


def describe(config: OssConfig, tensors: Tensors) -> Decoder:
    rotary, count, used = config.rotary(tensors), config.num_local_experts, config.num_experts_per_tok
    experts = Experts(
        count=count, used=used, width=config.intermediate_size, sharpness=1.702, shift=1.0, limit=config.swiglu_limit
    )
    windows = (config.sliding_window if kind == SLIDING else None for kind in config.kinds_of_layer([SLIDING, FULL]))
    return config.decoder([Layer(config.attention(rotary, window=each, has_sinks=True), experts) for each in windows])


def arrange_checkpoint(decoder: Decoder, tensors: Tensors) -> None:
    """Separate the experts' gate and up, whose outputs are interleaved."""
    for index, layer in enumerate(decoder.layers):
        assert isinstance(layer.mlp, Experts)
        stem, count, inner, outer = f"model.layers.{index}.mlp.experts", layer.mlp.count, layer.mlp.width, decoder.width
        both = _matrices(tensors, f"{stem}.gate_up_proj", count, 2 * inner, outer)
        biases = take(tensors, f"{stem}.gate_up_proj_bias", count, 2 * inner)
        for side, module in enumerate(("gate_proj", "up_proj")):
            weight, bias = _every_other(both, biases, side)
            tensors[f"{stem}.{module}.weight"], tensors[f"{stem}.{module}.bias"] = weight, bias
        tensors[f"{stem}.down_proj.weight"] = _matrices(tensors, f"{stem}.down_proj", count, outer, inner)
        tensors[f"{stem}.down_proj.bias"] = take(tensors, f"{stem}.down_proj_bias", count, outer)


def _every_other(weights: Tensor, biases: Tensor, first: int) -> tuple[Tensor, Tensor]:
    count, outputs = biases.shape[0], biases.shape[1] // 2
    half = weights.picked(count * outputs, lambda rows: 2 * rows + first)
    shape = (count, outputs, weights.shape[-1])
    return replace(half, shape=shape), biases.changed(lambda values: values[:, first::2], shape[:2])


def _matrices(tensors: Tensors, name: str, count: int, outputs: int, inputs: int) -> Tensor:
    """Return the experts' matrices with a row for each output. They are stored in MXFP4, or else transposed."""
    shape = (count, outputs, inputs)
    codes, scales = tensors.get(f"{name}_blocks"), tensors.get(f"{name}_scales")
    if codes and scales and codes.shape == (*scales.shape, 16) == (count, outputs, inputs // 32, 16):

        def as_in_gguf(rows: Rows) -> Any:
            pairs = codes.read((rows[:, None] * (inputs // 32) + np.arange(inputs // 32)).ravel())
            halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 2, 16)
            return np.hstack([scales.read(rows).reshape(-1, 1), halves[:, 0] | halves[:, 1] << 4]).reshape(
                len(rows), -1
            )

        return Tensor("MXFP4", shape, as_in_gguf)
    stored = take(tensors, name, count, inputs, outputs)
    parts = [stored.part(each * inputs, inputs).changed(np.transpose, shape[1:]) for each in range(count)]
    return replace(joined(parts, count * outputs, lambda rows: np.divmod(rows, outputs)), shape=shape)


FAMILY = Family(
    title="gpt-oss",
    model_types=("gpt_oss",),
    gguf_architectures=("gpt-oss",),
    describe=describe,
    config=OssConfig,
    checkpoint_names={"self_attn.sinks": "self_attn.sinks.weight"},
    arrange_checkpoint=arrange_checkpoint,
    gguf_settings=lambda keys: {} if "rope.scaling.yarn_truncate" in keys else {"rope": {"truncate": False}},
    gguf_names={"post_attention_norm": "post_attention_layernorm"},
    template=_TEMPLATE,
    sampling=Sampling(temperature=1.0, top_p=1.0),
)
