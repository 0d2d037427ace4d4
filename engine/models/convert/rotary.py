"""Rotary position embeddings (RoPE): how fast each pair of a head's dimensions turns with the position."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.models.convert.tensor import Tensor

KINDS = ("default", "linear", "llama3", "yarn", "longrope", "su", "proportional")
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e31)]
_Bounded = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Rope(msgspec.Struct, frozen=True):
    """The settings for RoPE as config.json has them, which say how a long context is scaled."""

    rope_type: str | None = None
    type: str = "default"  # the older spelling
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e31)] | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1, lt=2**31)] | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    attention_factor: _Bounded | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: _Bounded | None = None
    mscale_all_dim: _Bounded | None = None
    long_factor: list[Positive] | None = None
    short_factor: list[Positive] | None = None
    mrope_section: list[Annotated[int, msgspec.Meta(ge=0, le=1024)]] | None = None
    llama_4_scaling_beta: _Bounded | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


@dataclass(frozen=True)
class Rotary:
    """The rotation of one kind of layer. `rope` has all of its settings filled in."""

    size: int  # how many of a head's dimensions the tables cover
    rope: Rope
    divisors: Tensor | None = None  # of each pair's speed
    short_divisors: Tensor | None = None  # in their place, for a context that is no longer than the trained one
    has_axes: bool = False  # in an image, the pairs take turns to follow the time, the row and the column

    def __hash__(self) -> int:
        return hash((self.size, self.rope.rope_theta))

    def is_plain_for(self, head_size: int) -> bool:
        return self.size == head_size and self.short_divisors is None and not self.has_axes

    @property
    def trained_length(self) -> int:
        assert self.rope.original_max_position_embeddings
        return self.rope.original_max_position_embeddings

    def axes(self) -> NDArray[np.int64]:
        """Return which of an image's three axes each pair follows."""
        pairs, sections = np.arange(self.size // 2), np.array([*(self.rope.mrope_section or [11, 11, 10]), 0, 0, 0])
        return np.where(pairs < 3 * sections[pairs % 3], pairs % 3, 0)

    def table(self, function: Any, positions: NDArray[np.int64], *, is_short: bool = False) -> NDArray[np.float64]:
        """Return the cosines or the sines: a row for each position, and a column for each pair."""
        speeds = self._speeds()
        if divisors := self.short_divisors if is_short else self.divisors:
            speeds = speeds / divisors.values()
        table: NDArray[np.float64] = function(np.outer(positions, speeds)) * self._gain()
        return table

    def _speeds(self) -> NDArray[np.float64]:
        rope, pairs = self.rope, np.arange(self.size // 2)
        assert rope.rope_theta and rope.factor
        speeds = rope.rope_theta ** (-2 * pairs / self.size)
        # Every kind of scaling slows the pairs' rotation. `slowed` is 0 for a pair that keeps its speed, 1 for a pair
        # whose speed is divided by `factor`, and in between for a blend of the two.
        slowed = np.full(len(pairs), float(rope.kind in ("linear", "proportional")))
        if rope.kind == "llama3":
            turns = self.trained_length * speeds / (2 * math.pi)
            slowed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
        elif rope.kind == "yarn":
            low, high = (
                self.size / 2 * math.log(self.trained_length / (2 * math.pi * turns), rope.rope_theta)
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            slowed = np.interp(pairs, [max(low, 0), min(high, self.size - 1)], [0, 1])
        elif rope.kind == "proportional":  # only the fastest pairs turn at all
            speeds[int((rope.partial_rotary_factor or 1) * self.size // 2) :] = 0
        return np.asarray(speeds * (1 - slowed + slowed / rope.factor))

    def _gain(self) -> float:
        rope, stretch = self.rope, math.log(max(self.rope.factor or 1, 1))
        if rope.attention_factor:
            return rope.attention_factor
        if rope.kind == "yarn":
            scales = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1.0, 0.0)
            return (1 + 0.1 * scales[0] * stretch) / (1 + 0.1 * scales[1] * stretch)
        return math.sqrt(1 + stretch / math.log(self.trained_length)) if self.short_divisors else 1.0
