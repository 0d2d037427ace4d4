"""Gemma 4: Gemma 3 with wider heads in its full layers, and a norm for the values.

The small models' upper layers read the keys and values of lower ones, and each layer has an embedding of its own.
"""

from dataclasses import replace
from typing import Any

import msgspec

from engine.models.convert.config import FULL, SLIDING, Count, UnsupportedFeatureError, Window
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families import gemma3
from engine.models.convert.families.family import Family, Keys
from engine.models.convert.tensor import Tensors

_TEMPLATE = (
    "{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class _Heads(msgspec.Struct):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(gemma3.GemmaConfig, kw_only=True):
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # newer checkpoints have this in place of the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Window = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Window | None = None
    enable_moe_block: bool = False


def describe(config: Gemma4Config, tensors: Tensors) -> Decoder:
    if config.enable_moe_block:
        raise UnsupportedFeatureError("it is a Gemma 4 with experts")
    wide_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
    wide = next(iter((config.per_layer_config or {}).values()), _Heads(config.global_head_dim, wide_heads))
    size, shared = wide.head_dim or config.head_size, dict[str, Any](scale=1.0, norms_qk=True, norms_v=True)
    attentions = {
        FULL: config.attention(
            config.rotary(tensors, head_size=size, default=_FULL_ROPE),
            head_size=size,
            kv_heads=wide.num_key_value_heads or config.num_key_value_heads or config.num_attention_heads,
            uses_k_as_v=config.attention_k_eq_v,
            **shared,
        ),
        SLIDING: config.attention(
            config.rotary(tensors, SLIDING, default={"rope_theta": config.rope_local_base_freq}),
            window=config.sliding_window,
            sees_whole_image=config.use_bidirectional_attention == "vision",
            **shared,
        ),
    }
    kinds, layers, owners = config.kinds(), [], dict[str, int]()
    for index, kind in enumerate(kinds):
        attention, mlp = attentions[kind], config.mlp()
        if index < len(kinds) - config.num_kv_shared_layers:
            owners[kind] = index
        elif kind not in owners:
            raise UnsupportedFeatureError("it is a draft model, which reads another model's keys")
        else:
            attention = replace(attention, shares_layer=owners[kind])
            mlp = replace(mlp, width=mlp.width * (1 + config.use_double_wide_mlp))
            for module in "k_proj", "v_proj", "k_norm":  # some files have them, unused
                tensors.pop(f"model.layers.{index}.self_attn.{module}.weight", None)
        layers.append(Layer(attention, mlp, norms_branches=True, is_scaled=True))
    return config.decoder(
        layers,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        per_layer_width=config.hidden_size_per_layer_input or 0,
    )


def gguf_settings(keys: Keys) -> dict[str, Any]:
    slides, kv_heads, widths = (
        keys[key] for key in ("attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length")
    )
    by_kind = dict(zip(map(bool, slides), kv_heads if isinstance(kv_heads, list) else [kv_heads] * 1024, strict=False))
    per_layer_width = keys.get("embedding_length_per_layer_input")
    return {
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys["attention.key_length"],
        "num_key_value_heads": by_kind[True],
        "num_global_key_value_heads": by_kind[False],
        "attention_k_eq_v": f"blk.{slides.index(0)}.attn_v.weight" not in keys["tensors"],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": per_layer_width,
        "enable_moe_block": bool(keys.get("expert_count")),
        # The file does not state this. Of the published models, those without per-layer embeddings have it.
        "use_bidirectional_attention": None if per_layer_width else "vision",
    }


FAMILY = Family(
    title="Gemma 4",
    model_types=("gemma4_text", "gemma4_unified_text"),
    gguf_architectures=("gemma4",),
    describe=describe,
    config=Gemma4Config,
    checkpoint_names=gemma3.NORM_NAMES,
    gguf_settings=gguf_settings,
    template=_TEMPLATE,
    sampling=gemma3.SAMPLING,
)
