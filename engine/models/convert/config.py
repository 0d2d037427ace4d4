"""A model's settings, named as in config.json. A family adds its own, and a GGUF file's keys are translated to them."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.models.convert import rotary
from engine.models.convert.description import Attention, Decoder, GatedMlp, Layer
from engine.models.convert.rotary import Rope, Rotary
from engine.models.convert.tensor import MismatchError, Tensors, computed, take

# The upper limits are far beyond any real model. They keep a damaged file from making us allocate without end.
Count = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Width = Annotated[int, msgspec.Meta(gt=0, le=2**21)]
Length = Annotated[int, msgspec.Meta(gt=1, lt=2**31)]
Factor = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Theta = Annotated[float, msgspec.Meta(gt=1, le=1e31)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
Window = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]  # 0 for none
FULL, SLIDING = "full_attention", "sliding_attention"


class UnsupportedFeatureError(Exception):
    """A model has a feature that the converter lacks. The message says why, as in "its activation is relu"."""


class Config(msgspec.Struct, kw_only=True):
    """The settings that most families share, with Llama's defaults. Its methods describe Llama's parts."""

    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Length
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Share = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    sliding_window: Window | None = None
    rope_theta: Theta = 10000.0
    rope_scaling: dict[str, Any] | None = None  # transformers 4
    rope_parameters: dict[str, Any] | None = None  # transformers 5, where it may have an entry for each kind of layer
    partial_rotary_factor: Share = 1.0
    original_max_position_embeddings: Length | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def kinds_of_layer(self, default: list[str], *known: str) -> list[str]:
        """Return `layer_types`, or else `default` repeated for all layers. Only those kinds and `known` are allowed."""
        count = self.num_hidden_layers
        kinds = self.layer_types or (default * count)[:count]
        if len(kinds) < count:
            raise MismatchError(f"it has {count} layers, but gives the kinds of {len(kinds)}")
        if strange := next((kind for kind in kinds if kind not in (*default, *known)), None):
            raise UnsupportedFeatureError(f"it has layers of the kind {strange[:50]}")
        return kinds[:count]

    def rotary(
        self, tensors: Tensors, kind: str = FULL, *, head_size: int | None = None, default: dict[str, Any] | None = None
    ) -> Rotary:
        """Return the rotation of one kind of layer. A GGUF file has the divisors of its full layers as tensors."""
        given = self.rope_parameters or self.rope_scaling or {}
        own = given.get(kind) if FULL in given or SLIDING in given else given if kind == FULL else None
        rope = msgspec.convert(own or default or {}, Rope)
        if rope.kind not in rotary.KINDS:
            raise UnsupportedFeatureError(f"its RoPE scaling is {rope.kind[:50]}")
        longest, share = self.max_position_embeddings, rope.partial_rotary_factor or self.partial_rotary_factor
        trained = self.original_max_position_embeddings or rope.original_max_position_embeddings or longest
        rope = replace(
            rope,
            rope_theta=rope.rope_theta or self.rope_theta,
            original_max_position_embeddings=trained,
            factor=rope.factor or (1.0 if rope.kind == "proportional" else longest / trained),
        )
        size = round((head_size or self.head_size) * (1 if rope.kind == "proportional" else share))
        if not size or size % 2:
            raise UnsupportedFeatureError(f"it rotates {size} dimensions of each head")
        divisors = {name: tensors.pop(name) for name in _DIVISORS if kind == FULL and name in tensors}
        for name, listed in zip(_DIVISORS[1:], (rope.long_factor, rope.short_factor), strict=True):
            if listed:
                divisors[name] = computed((len(listed),), listed.copy)
        usual, long, short = (take(divisors, name, size // 2) if name in divisors else None for name in _DIVISORS)
        return Rotary(size, rope, long or usual, short)

    def attention(self, rotary: Rotary | None, **changes: Any) -> Attention:
        """Return Llama's attention, with the fields of `changes` replaced."""
        heads, size = self.num_attention_heads, changes.get("head_size", self.head_size)
        if size % 16 or not 0 < size <= 1024:
            raise UnsupportedFeatureError(f"its head size, {size}, is not a multiple of 16 up to 1,024")
        usual = {"heads": heads, "kv_heads": self.num_key_value_heads or heads, "head_size": size, "scale": size**-0.5}
        attention = Attention(rotary=rotary, **usual | changes)
        if heads % attention.kv_heads:
            raise MismatchError(f"its {heads} heads cannot share {attention.kv_heads} heads of keys evenly")
        return attention

    def mlp(self) -> GatedMlp:
        if self.hidden_act != "silu":
            raise UnsupportedFeatureError(f"its activation is {self.hidden_act[:50]}")
        return GatedMlp(self.intermediate_size)

    def decoder(self, layers: list[Layer], **changes: Any) -> Decoder:
        usual: dict[str, Any] = {
            "vocabulary": self.vocab_size,
            "width": self.hidden_size,
            "context_length": self.max_position_embeddings,
            "epsilon": self.rms_norm_eps,
            "is_tied": self.tie_word_embeddings,
        }
        return Decoder(layers=layers, **usual | changes)


_DIVISORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
