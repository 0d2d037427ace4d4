"""Phi-3 and Phi-4: Mistral with fused projections. The small ones rotate only part of a head, and use long RoPE."""

from engine.models.convert.config import Config, Share
from engine.models.convert.families import mistral
from engine.models.convert.families.family import Family

_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


class PhiConfig(Config, kw_only=True):
    rms_norm_eps: Share = 1e-5


FAMILY = Family(
    title="Phi-3 and 4",
    model_types=("phi3",),
    gguf_architectures=("phi3",),
    describe=mistral.describe,
    config=PhiConfig,
    gguf_names={"ffn_up": "mlp.gate_up_proj"},
    template=_TEMPLATE,
)
