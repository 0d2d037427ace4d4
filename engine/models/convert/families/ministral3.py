"""Ministral 3: Llama with YaRN, and queries that grow once the position passes the trained length."""

from engine.models.convert.config import Config
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families import mistral
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling


def describe(config: Config, tensors: Tensors) -> Decoder:
    rotary = config.rotary(tensors)
    growth = (beta, rotary.trained_length) if (beta := rotary.rope.llama_4_scaling_beta) else None
    attention = config.attention(rotary, window=config.sliding_window, query_growth=growth)
    return config.decoder([Layer(attention, config.mlp())] * config.num_hidden_layers)


FAMILY = Family(
    title="Ministral 3",
    model_types=("ministral3",),
    gguf_architectures=("mistral3",),
    describe=describe,
    interleaves_rotary=True,
    template=mistral.TEMPLATE,
    sampling=Sampling(temperature=0.15),
)
