"""Tiny models and adapters whose logits, from transformers and PEFT, are kept in logits.json."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from engine.models.tiny import write_tiny_checkpoint

TOKENS = [(7 * index * index + 3) % 250 + 3 for index in range(48)]
KEPT = slice(3, 27)  # of the last position's logits
LOGITS_PATH = Path(__file__).with_name("logits.json")

_TRAINED = {"factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama": {},
    "llama3-rope": {
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_TRAINED}
    },
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50000.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 256, "rope_theta": 1e6},
    "qwen2-tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", **_TRAINED}},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
}

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "q-and-v": {"target_modules": ["q_proj", "v_proj"]},
    "k-alone": {"target_modules": ["k_proj"], "r": 2},
    "everything": {"target_modules": ALL, "r": 8},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"down_proj": 24, "layers.1.self_attn.q_proj": 1},
    },
    "rslora": {"target_modules": ["o_proj", "up_proj"], "use_rslora": True},
    "fp16": {"target_modules": ["q_proj", "gate_proj"], "dtype": np.float16},
    "bf16": {"target_modules": ["v_proj", "o_proj"], "dtype": ml_dtypes.bfloat16},
}


def expected(name):
    return np.array(json.loads(LOGITS_PATH.read_bytes())[name])


def write_model(folder, name):
    """As the hub has them: in bf16, and in two files."""
    write_tiny_checkpoint(folder, **MODELS[name])
    weights = {key: array.astype(ml_dtypes.bfloat16) for key, array in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    owners = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(sorted(weights))}
    for shard in set(owners.values()):
        save_file({key: weights[key] for key in weights if owners[key] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    return folder


def write_adapter(folder, kind, **changes):
    """A PEFT folder for the tiny Llama."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, **ADAPTERS[kind], **changes}
    dtype, random, tensors = config.pop("dtype", np.float32), np.random.default_rng(len(kind)), {}
    sizes = {
        "k_proj": (128, 64),
        "v_proj": (128, 64),
        "gate_proj": (128, 256),
        "up_proj": (128, 256),
        "down_proj": (256, 128),
    }
    for layer in range(2):
        for module in config["target_modules"]:
            (inputs, outputs), rank = (
                sizes.get(module, (128, 128)),
                config.get("rank_pattern", {}).get(module, config["r"]),
            )
            stem = f"base_model.model.model.layers.{layer}.{'self_attn' if module in ALL[:4] else 'mlp'}.{module}"
            tensors[f"{stem}.lora_A.weight"] = random.normal(0, 0.1, (rank, inputs)).astype(dtype)
            tensors[f"{stem}.lora_B.weight"] = random.normal(0, 0.1, (outputs, rank)).astype(dtype)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
