"""Qwen3: Qwen2 without the biases, and with a norm for each head's queries and keys."""

import functools

from engine.models.convert.families import qwen2
from engine.models.convert.families.family import Family
from engine.models.traits import Sampling

FAMILY = Family(
    title="Qwen3",
    model_types=("qwen3",),
    gguf_architectures=("qwen3",),
    describe=functools.partial(qwen2.describe, norms_qk=True),
    config=qwen2.QwenConfig,
    genai_type="qwen3",
    keeps_first_layout=True,
    sampling=Sampling(temperature=0.6, top_k=20, top_p=0.95),
)
