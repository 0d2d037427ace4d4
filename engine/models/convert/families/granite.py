"""Dense Granite: Llama with four multipliers. Granite 4 calls itself a hybrid, even if it has only attention."""

from dataclasses import replace
from typing import Any

from engine.models.convert.config import FULL, Config, Factor, UnsupportedFeatureError, Width
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families.family import Family, Keys
from engine.models.convert.tensor import Tensors

_TEMPLATE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)


class GraniteConfig(Config, kw_only=True):
    attention_multiplier: Factor = 1.0
    embedding_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0
    shared_intermediate_size: Width | None = None
    num_local_experts: int = 0
    position_embedding_type: str | None = "rope"


def describe(config: GraniteConfig, tensors: Tensors) -> Decoder:
    if config.num_local_experts:
        raise UnsupportedFeatureError("it is a Granite with experts")
    rotary = config.rotary(tensors) if config.position_embedding_type == "rope" else None
    attention = config.attention(rotary, scale=config.attention_multiplier)
    mlp = replace(config.mlp(), width=config.shared_intermediate_size or config.intermediate_size)
    return config.decoder(
        [Layer(attention, mlp) for _ in config.kinds_of_layer(["attention"], FULL)],
        embedding_scale=config.embedding_multiplier,
        branch_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def gguf_settings(keys: Keys) -> dict[str, Any]:
    kv_heads = keys.get("attention.head_count_kv")
    return {
        "attention_multiplier": keys.get("attention.scale"),
        "embedding_multiplier": keys.get("embedding_scale"),
        "residual_multiplier": keys.get("residual_scale"),
        "logits_scaling": keys.get("logit_scale"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "layer_types": [FULL if each else "mamba" for each in kv_heads] if isinstance(kv_heads, list) else None,
    }


FAMILY = Family(
    title="dense Granite",
    model_types=("granite", "granitemoehybrid"),
    gguf_architectures=("granite", "granitehybrid"),
    describe=describe,
    config=GraniteConfig,
    checkpoint_names={"shared_mlp.input_linear": "mlp.gate_up_proj", "shared_mlp.output_linear": "mlp.down_proj"},
    gguf_settings=gguf_settings,
    interleaves_rotary=True,
    template=_TEMPLATE,
)
