"""Llama, and the many models that are built like it, such as SmolLM2."""

from engine.models.convert.config import Config
from engine.models.convert.description import Decoder, Layer
from engine.models.convert.families.family import Family
from engine.models.convert.tensor import Tensors

_TEMPLATE = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def describe(config: Config, tensors: Tensors) -> Decoder:
    return config.decoder([Layer(config.attention(config.rotary(tensors)), config.mlp())] * config.num_hidden_layers)


FAMILY = Family(
    title="Llama",
    model_types=("llama",),
    gguf_architectures=("llama",),
    describe=describe,
    keeps_first_layout=True,
    interleaves_rotary=True,
    template=_TEMPLATE,
)
