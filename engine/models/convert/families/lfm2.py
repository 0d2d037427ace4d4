"""LFM2 and 2.5: most layers have a short gated convolution in place of attention."""

from typing import Any

from engine.models.convert.config import FULL, SLIDING, Config, Count, Share, Theta, Width
from engine.models.convert.description import Attention, Decoder, GatedMlp, Layer, ShortConvolution
from engine.models.convert.families.family import Family, Keys
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling

CHECKPOINT_NAMES = {
    "model.embedding_norm": "model.norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "self_attn.out_proj": "self_attn.o_proj",
    "self_attn.q_layernorm": "self_attn.q_norm",
    "self_attn.k_layernorm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


class LfmConfig(Config, kw_only=True):
    intermediate_size: Width = 12288  # the MLP's real width follows from several settings, so its weights are asked
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # the older spelling
    rope_theta: Theta = 1e6
    norm_eps: Share = 1e-5
    conv_L_cache: Count = 3
    full_attn_idxs: list[int] | None = None

    def describe(self, tensors: Tensors, attentions: dict[str, Attention], *, norms_branches: bool = False) -> Decoder:
        indices = range(self.num_hidden_layers)
        usual = [FULL if index in (self.full_attn_idxs or indices) else "conv" for index in indices]
        gate = tensors.get("model.layers.0.mlp.gate_proj.weight")
        mlp = GatedMlp(gate.shape[0] if gate else self.intermediate_size)
        kinds = self.kinds_of_layer(usual, "conv", *attentions)
        mixers = (attentions.get(kind) or ShortConvolution(self.conv_L_cache) for kind in kinds)
        layers = [Layer(mixer, mlp, norms_branches) for mixer in mixers]
        is_tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        return self.decoder(layers, epsilon=self.norm_eps, is_tied=is_tied)


def describe(config: LfmConfig, tensors: Tensors) -> Decoder:
    return config.describe(tensors, {FULL: config.attention(config.rotary(tensors), norms_qk=True)})


def gguf_settings(keys: Keys) -> dict[str, Any]:
    slides = keys.get("attention.sliding_window_pattern") or [False] * 1024
    layers = zip(keys["attention.head_count_kv"], slides, strict=False)
    return {
        "layer_types": ["conv" if not kv_heads else SLIDING if slides else FULL for kv_heads, slides in layers],
        "conv_L_cache": keys["shortconv.l_cache"],
        "norm_eps": keys["attention.layer_norm_rms_epsilon"],
    }


FAMILY = Family(
    title="LFM2 and 2.5",
    model_types=("lfm2",),
    gguf_architectures=("lfm2",),
    describe=describe,
    config=LfmConfig,
    checkpoint_names=CHECKPOINT_NAMES,
    gguf_settings=gguf_settings,
    gguf_names={"token_embd_norm": "model.norm"},
    sampling=Sampling(temperature=0.3, min_p=0.15, repetition_penalty=1.05),
)
