"""Gemma 3: five layers of six have a sliding window, and each branch has a norm after it as well as before."""

from typing import Any

from engine.models.convert.config import (
    FULL,
    SLIDING,
    Config,
    Count,
    Factor,
    Length,
    Theta,
    UnsupportedFeatureError,
    Width,
    Window,
)
from engine.models.convert.description import Decoder, GatedMlp, Layer
from engine.models.convert.families.family import Family, Keys, add_one_to_gains
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling

_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ m.content }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
NORM_NAMES = {
    "post_attention_layernorm": "mixer_result_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_result_norm",
}
SAMPLING = Sampling(temperature=1.0, top_k=64, top_p=0.95)


class GemmaConfig(Config, kw_only=True):
    """The published checkpoints leave out whatever equals transformers' default."""

    vocab_size: Width = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Length = 131072
    tie_word_embeddings: bool = True
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 1e4
    sliding_window: Window | None = 4096
    sliding_window_pattern: Count = 6
    query_pre_attn_scalar: Factor = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Factor | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str | None = None

    def kinds(self) -> list[str]:
        if self.attn_logit_softcapping or self.use_bidirectional_attention in (True, "all"):
            raise UnsupportedFeatureError("its attention has a soft cap, or is bidirectional as in an embedding model")
        return self.kinds_of_layer([SLIDING] * (self.sliding_window_pattern - 1) + [FULL], SLIDING)

    def mlp(self) -> GatedMlp:
        if self.hidden_activation != "gelu_pytorch_tanh":
            raise UnsupportedFeatureError(f"its activation is {self.hidden_activation[:50]}")
        return GatedMlp(self.intermediate_size, "gelu")


def describe(config: GemmaConfig, tensors: Tensors) -> Decoder:
    shared: dict[str, Any] = {"scale": config.query_pre_attn_scalar**-0.5, "norms_qk": True, "sees_whole_image": True}
    local = config.rotary(tensors, SLIDING, default={"rope_theta": config.rope_local_base_freq})
    attentions = {
        FULL: config.attention(config.rotary(tensors), **shared),
        SLIDING: config.attention(local, window=config.sliding_window, **shared),
    }
    layers = [Layer(attentions[kind], config.mlp(), norms_branches=True) for kind in config.kinds()]
    return config.decoder(layers, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)


def gguf_settings(keys: Keys) -> dict[str, Any]:
    """The file does not state the scale of the scores. Only the 27B model, with its 62 layers, has an unusual one."""
    is_27b = keys["block_count"] == 62
    scalar = keys["embedding_length"] / keys["attention.head_count"] if is_27b else keys["attention.key_length"]
    return {"query_pre_attn_scalar": scalar, "sliding_window_pattern": 6 if keys.get("attention.sliding_window") else 1}


FAMILY = Family(
    title="Gemma 3",
    model_types=("gemma3_text",),
    gguf_architectures=("gemma3",),
    describe=describe,
    config=GemmaConfig,
    checkpoint_names=NORM_NAMES,
    arrange_checkpoint=add_one_to_gains,
    gguf_settings=gguf_settings,
    template=_TEMPLATE,
    sampling=SAMPLING,
)
