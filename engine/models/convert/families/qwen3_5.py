"""Dense Qwen3.5 and its successors: three layers of four have a delta net, and the attention is gated."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.models.convert.config import FULL, Config, Count, Share
from engine.models.convert.description import Decoder, DeltaNet, Layer
from engine.models.convert.families.family import Family, Keys, add_one_to_gains
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling

_LINEAR = "linear_attention"
_GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.decay_rate",
    "ssm_dt": "linear_attn.dt",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


class Qwen35Config(Config, kw_only=True):
    head_dim: Count | None = 256
    partial_rotary_factor: Share = 0.25
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    tiles_keys: bool = False  # GGUF files reorder the value heads in this way


def describe(config: Qwen35Config, tensors: Tensors) -> Decoder:
    attention = config.attention(replace(config.rotary(tensors), has_axes=True), norms_qk=True, gate="in q_proj")
    delta_net = DeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        tiles_keys=config.tiles_keys,
    )
    kinds = config.kinds_of_layer([_LINEAR] * (config.full_attention_interval - 1) + [FULL], _LINEAR)
    return config.decoder([Layer(attention if kind == FULL else delta_net, config.mlp()) for kind in kinds])


def arrange_checkpoint(decoder: Decoder, tensors: Tensors) -> None:
    add_one_to_gains(decoder, tensors)
    for name in [name for name in tensors if name.endswith(".A_log")]:
        tensors[name.replace("A_log", "decay_rate")] = tensors.pop(name).changed(lambda values: -np.exp(values))


def gguf_settings(keys: Keys) -> dict[str, Any]:
    return {
        "layer_types": [_LINEAR if each else FULL for each in keys.get("attention.recurrent_layers", [])],
        "full_attention_interval": keys.get("full_attention_interval"),
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "tiles_keys": True,
    }


FAMILY = Family(
    title="dense Qwen3.5",
    model_types=("qwen3_5_text",),
    gguf_architectures=("qwen35",),
    describe=describe,
    config=Qwen35Config,
    checkpoint_names={"linear_attn.dt_bias": "linear_attn.dt.bias"},
    arrange_checkpoint=arrange_checkpoint,
    gguf_settings=gguf_settings,
    gguf_names=_GGUF_NAMES,
    sampling=Sampling(temperature=1.0, top_k=20, top_p=0.95),
)
