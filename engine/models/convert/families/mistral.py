"""Mistral: Llama with an optional sliding window. Its GGUF files call themselves Llama."""

from engine.models.convert.config import Config
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def describe(config: Config, tensors: Tensors) -> Decoder:
    attention = config.attention(config.rotary(tensors), window=config.sliding_window)
    return config.decoder([Layer(attention, config.mlp())] * config.num_hidden_layers)


FAMILY = Family(
    title="Mistral",
    model_types=("mistral",),
    gguf_architectures=(),
    describe=describe,
    genai_type="mistral",
    keeps_first_layout=True,
    template=TEMPLATE,
)
