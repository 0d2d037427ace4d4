"""Read a checkpoint's config.json, and refuse by name any feature that the converter could only approximate."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.base.errors import UserError
from engine.base.files import read_json

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2 and 2.5", "qwen3": "Qwen3"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

Positive = Annotated[int, msgspec.Meta(gt=0)]


class UnsupportedModelError(UserError):
    """The converter cannot build this model. The message says why, and how else to get an ONNX version."""

    def __init__(self, what: str, model: object = "MODEL") -> None:
        super().__init__(
            f"DML Chat cannot convert this model: {what}. It converts {', '.join(FAMILIES.values())}. "
            "Use a ready ONNX version, or build one with the runtime's own builder, which needs PyTorch: "
            f"python -m onnxruntime_genai.models.builder -m {model} -o OUT -p int4 -e dml (or -e cpu)"
        )


class Rope(msgspec.Struct):
    """The settings for rotary position embeddings (RoPE) in config.json, which say how a long context is scaled."""

    rope_type: str | None = None
    type: str = "default"  # the older spelling
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float | None = None
    partial_rotary_factor: float = 1.0

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Architecture(msgspec.Struct):
    """A model's dimensions and options. The fields are named as in config.json, with transformers' defaults."""

    model_type: str
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    max_position_embeddings: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: Rope | None = None  # transformers 4
    rope_parameters: Rope | None = None  # transformers 5
    partial_rotary_factor: float = 1.0
    sliding_window: int | None = None
    use_sliding_window: bool = False
    quantization_config: dict[str, Any] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def context_length(self) -> int:
        """The longest context that the converted model supports, which ends where a sliding window would begin.

        DirectML ignores a sliding window. That makes no difference as long as the context is within its length.
        """
        slides = self.model_type == "mistral" or self.use_sliding_window
        window = self.sliding_window if slides else None
        return min(self.max_position_embeddings, window or self.max_position_embeddings)

    def rotary_tables(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return RoPE's tables of cosines and of sines: a row for each position, a column for each pair in a head."""
        rope, gain = self.rope, 1.0
        theta = rope.rope_theta or self.rope_theta
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        pairs = np.arange(self.head_size // 2)
        speeds = theta ** (-2 * pairs / self.head_size)
        # Every kind of scaling slows the pairs' rotation. `slowed` is 0 for a pair that keeps its speed, 1 for a pair
        # whose speed is divided by `factor`, and in between for a blend of the two.
        slowed = np.full(len(pairs), float(rope.kind == "linear"))
        if rope.kind == "llama3":
            turns = trained * speeds / (2 * math.pi)
            slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
        elif rope.kind == "yarn":
            low, high = (
                self.head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            slowed = np.interp(pairs, [max(low, 0), min(high, self.head_size - 1)], [0, 1])
            gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
        angles = np.outer(np.arange(self.context_length), speeds * (1 - slowed + slowed / rope.factor))
        return np.cos(angles) * gain, np.sin(angles) * gain


def read_architecture(path: Path, model: object = None) -> Architecture:
    """Read the config.json at `path`, or raise an UnsupportedModelError if the converter cannot build that model.

    The error suggests a command for the runtime's own builder, and `model` is the model's name in that command.
    """
    model = model or path.parent
    family = read_json(path, dict[str, Any]).get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise UnsupportedModelError(f"its architecture is {family or 'not stated'}", model)
    found = read_json(path, Architecture)
    refusals = {
        f"its activation is {found.hidden_act}": found.hidden_act != "silu",
        f"its RoPE scaling is {found.rope.kind}": found.rope.kind not in _ROPE_TYPES,
        "its RoPE scaling sets mscale": found.rope.mscale is not None,
        "it sets partial_rotary_factor": found.partial_rotary_factor != 1 or found.rope.partial_rotary_factor != 1,
        "its weights are already quantised (quantization_config)": found.quantization_config is not None,
        f"its head size, {found.head_size}, is not a multiple of 16": found.head_size % 16 != 0,
    }
    for what, applies in refusals.items():
        if applies:
            raise UnsupportedModelError(what, model)
    return found
