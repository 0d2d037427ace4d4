"""How the converter lays out a model's graph for a provider. docs/performance.md gives the reasons."""

from dataclasses import dataclass

_WIDE_BLOCKS_FROM_HIDDEN_SIZE = 768  # SmolLM2-135M loses accuracy with them, and 360M next to none


@dataclass(frozen=True)
class Layout:
    half: bool  # fp16 activations
    fused: bool  # packed projections, fused norms, and rotation inside the attention
    int8_arithmetic: bool = False
    capturable: bool = False  # inputs in int32, and no node that reads a shape, which would put it on the CPU
    fuses_4_bit_qkv: bool = False  # the provider makes one kernel of the norm, q, k and v, if they come apart
    expert_bits: int = 8  # what experts are rounded to, if the operator for them lacks their own format

    def block_size(self, bits: int, hidden_size: int, inputs: int) -> int | None:
        """Return how many quantised weights share one scale, or None if a row cannot be cut into even blocks.

        The CPU keeps three floats for each block, so wider blocks save it memory as well as time.
        """
        is_wide = self.int8_arithmetic and bits == 8 and hidden_size >= _WIDE_BLOCKS_FROM_HIDDEN_SIZE
        return next((size for size in ((64, 32) if is_wide else (32,)) if inputs % size == 0), None)
