"""A tiny model of each family, as transformers saved it and as llama.cpp converted it, with transformers' logits.

They are kept in families.tar.xz, which tests.reference.generate_families makes. Each has a folder with its checkpoint,
`expected.npz`, and in `gguf/` its GGUF file and any projector.
"""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

ARCHIVE = Path(__file__).with_name("families.tar.xz")
TOKENS = [(7 * index * index + 3) % 94 + 3 for index in range(76)]
PROMPT_TOKENS = 70  # the logits from the last of these on are kept, for the first KEPT tokens of the vocabulary
KEPT = 100
IMAGE_AT = 5  # where in TOKENS a model that can see gets the tiles of `picture`, each after one more token

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}
_LONG = {"rope_type": "longrope", "long_factor": [1, 2, 3, 5, 8, 9], "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5]}
_KINDS = ["sliding_attention", "full_attention"]
_GEMMA3 = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 12, "num_hidden_layers": 6}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 12, "final_logit_softcapping": 5.0}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": _KINDS * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
_QWEN35 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_EXPERTS = {"head_dim": 32, "num_experts_per_tok": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}

# For each: its model_type, and the settings that differ from a small Llama's.
TEXT = {
    "llama": (
        "llama",
        {"rope_parameters": _YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    ),
    "mistral": ("mistral", {"sliding_window": 12}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite3": ("granite", _GRANITE),
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 64,
            "position_embedding_type": "rope",
        },
    ),
    "phi3": ("phi3", {"original_max_position_embeddings": 128}),
    "phi4-mini": (
        "phi3",
        {
            "original_max_position_embeddings": 32,
            "rope_parameters": _LONG | {"partial_rotary_factor": 0.75, "rope_theta": 1e4},
        },
    ),
    "gemma3": ("gemma3_text", _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4-small": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4-12b": (
        "gemma4_unified_text",
        _GEMMA4 | {"layer_types": _KINDS, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 32},
    ),
    "lfm3": ("lfm3", {"num_hidden_layers": 3, "layer_types": ["conv", *_KINDS], "head_dim": 32, "sliding_window": 12}),
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | {
            "num_local_experts": 4,
            "intermediate_size": 32,
            "sliding_window": 12,
            "swiglu_limit": 7.0,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
}
# For each: its model_type, its decoder's type and settings, its tower's settings, and its own.
SEEING = {
    "smolvlm": (
        "idefics3",
        "llama",
        {"architectures": ["VLlama3ForCausalLM"]},
        _TOWER | {"image_size": 16},
        {"scale_factor": 2},
    ),
    "gemma3-vision": (
        "gemma3",
        "gemma3_text",
        _GEMMA3,
        _TOWER | {"image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4-vision": (
        "gemma4",
        "gemma4_text",
        _GEMMA4_SMALL,
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64, "use_clipped_linears": True},
        {},
    ),
    "gemma4-large-vision": (
        "gemma4",
        "gemma4_text",
        _GEMMA4 | {"layer_types": _KINDS, "use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64, "standardize": True},
        {},
    ),
    "qwen3.5-vision": (
        "qwen3_5",
        "qwen3_5_text",
        _QWEN35,
        {
            "hidden_size": 32,
            "intermediate_size": 64,
            "depth": 2,
            "num_heads": 2,
            "patch_size": 4,
            "out_hidden_size": 64,
            "num_position_embeddings": 25,
        },
        {},
    ),
}
NAMES = [*TEXT, *SEEING]
WITH_EXPERTS = ["qwen3-moe", "gpt-oss"]


def picture(width=45, height=30):
    """Return a PNG file of coloured noise."""
    pixels = np.random.default_rng(0).integers(0, 256, (height // 5, width // 5, 3), np.uint8).repeat(5, 0).repeat(5, 1)
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def source(unpacked, name, kind):
    """Return the path to add a model from. `kind` is "safetensors" or "gguf"."""
    return unpacked / name / "gguf" / f"{name}.gguf" if kind == "gguf" else unpacked / name
