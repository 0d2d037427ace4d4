"""SmolLM3: Llama in which every fourth layer rotates nothing."""

from engine.models.convert.config import FULL, Config, Count, Theta
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling


class SmolConfig(Config, kw_only=True):
    tie_word_embeddings: bool = True
    rope_theta: Theta = 2e6
    no_rope_layers: list[int] | None = None  # in spite of its name, 1 for each layer that does rotate
    no_rope_layer_interval: Count = 4


def describe(config: SmolConfig, tensors: Tensors) -> Decoder:
    rotary, count = config.rotary(tensors), len(config.kinds_of_layer([FULL]))
    rotates = config.no_rope_layers or [(index + 1) % config.no_rope_layer_interval for index in range(count)]
    return config.decoder([Layer(config.attention(rotary if each else None), config.mlp()) for each in rotates[:count]])


FAMILY = Family(
    title="SmolLM3",
    model_types=("smollm3",),
    gguf_architectures=("smollm3",),
    describe=describe,
    config=SmolConfig,
    gguf_settings=lambda keys: {"no_rope_layers": keys.get("attention.rope_pattern")},
    interleaves_rotary=True,
    sampling=Sampling(temperature=0.6, top_p=0.95),
)
