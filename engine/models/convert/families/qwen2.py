"""Qwen2 and 2.5: Llama with biases on Q, K and V, and optionally a sliding window in the upper layers."""

from engine.models.convert.config import FULL, SLIDING, Config
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling


class QwenConfig(Config, kw_only=True):
    use_sliding_window: bool = False
    max_window_layers: int = 28


def describe(config: QwenConfig, tensors: Tensors, *, norms_qk: bool = False) -> Decoder:
    rotary, window = config.rotary(tensors), config.sliding_window if config.use_sliding_window else None
    usual = [SLIDING if index >= config.max_window_layers else FULL for index in range(config.num_hidden_layers)]
    attentions = (
        config.attention(rotary, window=window if kind == SLIDING else None, norms_qk=norms_qk)
        for kind in config.kinds_of_layer(usual, FULL, SLIDING)
    )
    return config.decoder([Layer(attention, config.mlp()) for attention in attentions])


FAMILY = Family(
    title="Qwen2 and 2.5",
    model_types=("qwen2",),
    gguf_architectures=("qwen2",),
    describe=describe,
    config=QwenConfig,
    genai_type="qwen2",
    keeps_first_layout=True,
    sampling=Sampling(temperature=0.7, top_k=20, top_p=0.8),
)
