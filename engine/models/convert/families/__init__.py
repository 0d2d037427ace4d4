"""The model families that the converter knows. Each is one module, which says what differs from Llama."""

from engine.models.convert.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from engine.models.convert.families.family import Family

_MODULES = (llama, mistral, ministral3, qwen2, qwen3, qwen3_5, smollm3, granite, phi3, gemma3, gemma4, lfm2, lfm3)
FAMILIES: list[Family] = [module.FAMILY for module in (*_MODULES, qwen3_moe, gpt_oss)]
