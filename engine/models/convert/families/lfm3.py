"""LFM3: LFM2 with sliding windows, a gate for each head, and a norm after each branch."""

from typing import Any

from engine.models.convert.config import FULL, SLIDING, Count, Theta, Window
from engine.models.convert.description import Decoder
from engine.models.convert.families import lfm2
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors


class Lfm3Config(lfm2.LfmConfig, kw_only=True):
    head_dim: Count | None = 128
    conv_L_cache: Count = 7
    sliding_window: Window | None = 256
    rope_local_base_freq: Theta = 1e4


def describe(config: Lfm3Config, tensors: Tensors) -> Decoder:
    is_gated = any(name.endswith("g_proj.weight") for name in tensors)
    shared: dict[str, Any] = {"norms_qk": True, "gate": "by head" if is_gated else None}
    full = config.rotary(tensors, default={"rope_type": "proportional", "partial_rotary_factor": 0.5})
    local = config.rotary(tensors, SLIDING, default={"rope_theta": config.rope_local_base_freq})
    attentions = {
        FULL: config.attention(full, **shared),
        SLIDING: config.attention(local, window=config.sliding_window, **shared),
    }
    return config.describe(tensors, attentions, norms_branches="model.layers.0.mlp_result_norm.weight" in tensors)


FAMILY = Family(
    title="LFM3",
    model_types=("lfm3",),
    gguf_architectures=("lfm3",),
    describe=describe,
    config=Lfm3Config,
    checkpoint_names=lfm2.CHECKPOINT_NAMES
    | {
        "post_operator_norm": "mixer_result_norm",
        "post_ffn_norm": "mlp_result_norm",
        "self_attn.gate_proj": "self_attn.g_proj",
    },
    gguf_settings=lfm2.gguf_settings,
    gguf_names={"attn_gate": "self_attn.g_proj"},
)
