"""Read a LoRA adapter in the folder format of Hugging Face's PEFT library, without PyTorch."""

import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, so that safetensors can read it)
import msgspec
from safetensors import SafetensorError
from safetensors.numpy import load_file

from engine.base.files import read_json
from engine.models.confinement import indexed_shards, require_inside
from engine.models.lora.matrices import AdapterError, Lora, Pair, Place, input_name, pair_up

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
_NOT_APPLIED = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "lora_bias": "LoRA biases",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "targets that are not modules",
    "use_qalora": "QA-LoRA",
    "arrow_config": "Arrow routing",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    base_model_name_or_path: str | None = None


def read_config(folder: Path) -> _Config:
    """Read a PEFT folder's configuration, or raise an AdapterError if it uses a feature that we do not apply."""
    if not (folder / CONFIG_NAME).is_file():
        raise AdapterError(f"{folder} has no {CONFIG_NAME}. Choose a PEFT folder, or an .onnx_adapter file.")
    raw, config = read_json(folder / CONFIG_NAME, dict[str, Any]), read_json(folder / CONFIG_NAME, _Config)
    refused = [f"{feature} ({key})" for key, feature in _NOT_APPLIED.items() if raw.get(key)]
    if config.peft_type != "LORA":
        refused.append(f"the method {config.peft_type}")
    if config.bias != "none":
        refused.append("trained biases (bias)")
    if str(config.init_lora_weights).startswith(_CHANGES_THE_BASE):
        refused.append(f"{config.init_lora_weights} initialisation, which changes the base weights")
    if refused:
        raise AdapterError(
            f"This adapter uses {' and '.join(refused)}, which DML Chat does not apply. "
            "Merge it into its base model with PEFT (merge_and_unload), and add that as a model."
        )
    return config


def read_peft(folder: Path) -> tuple[Lora, str | None]:
    """Return the matrices in a PEFT folder with their scale applied, and the base model if the folder names one."""
    require_inside(folder, [CONFIG_NAME, WEIGHTS_NAME, *indexed_shards(folder)])
    config, path = read_config(folder), folder / WEIGHTS_NAME
    if not path.is_file():
        raise AdapterError(f"{folder} has no {WEIGHTS_NAME}. A .bin file needs PyTorch: save it as safetensors.")
    try:
        tensors = load_file(path)
    except (SafetensorError, TypeError) as error:
        raise AdapterError(f"{path} is damaged, or a Git LFS pointer ({error}). Download it again.") from error
    lora = pair_up({name: tensor.T for name, tensor in tensors.items()}, path)
    scaled = {place: Pair(a, b * _scale(config, place, rank=len(b))) for place, (a, b) in lora.items()}
    return scaled, config.base_model_name_or_path


def _scale(config: _Config, place: Place, rank: int) -> float:
    """Return the factor by which PEFT multiplies the adapter's contribution at `place`."""
    module = input_name(place, "A").partition(".lora_")[0].replace(".attn.", ".self_attn.")
    patterns = config.alpha_pattern or {}
    try:
        alpha = next((patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config.lora_alpha)
    except re.error as error:
        raise AdapterError(f"The adapter's alpha_pattern is not valid ({error}). Correct {CONFIG_NAME}.") from error
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)
