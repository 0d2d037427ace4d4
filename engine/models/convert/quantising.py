"""Weights in blocks that share a scale, which is the form that the operator MatMulNBits takes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class Format(NamedTuple):
    """How a matrix is quantised: the bits of a code, the codes in a block, and whether each block has an offset."""

    bits: int
    block: int
    has_offsets: bool = False


class Blocks(NamedTuple):
    """A weight is its block's scale times (its code minus the middle code), plus its block's offset.

    `codes` has an axis each for rows, blocks and bytes. Two 4-bit codes share a byte, with the first in its low half.
    """

    bits: int
    codes: Bytes
    scales: NDArray[Any]
    offsets: Floats | None = None

    def values(self) -> Floats:
        codes = np.stack([self.codes & 15, self.codes >> 4], -1) if self.bits == 4 else self.codes
        centred: Floats = codes.reshape(*self.scales.shape, -1) - np.float32(1 << (self.bits - 1))
        centred *= self.scales[..., None]
        if self.offsets is not None:
            centred += self.offsets[..., None]
        return centred.reshape(len(centred), -1)


def pack_nibbles(codes: Bytes) -> Bytes:
    """Put each two neighbouring 4-bit codes into one byte."""
    pairs: NDArray[np.uint16] = np.ascontiguousarray(codes).view("<u2")
    return (pairs | pairs >> 4).astype(np.uint8)


def quantize(rows: Floats, bits: int, block: int, dtype: Any) -> Blocks:
    """Round each weight to the nearest code of its block. The scales have the type `dtype`."""
    middle = 1 << (bits - 1)
    blocks = rows.reshape(len(rows), -1, block)
    high, low = blocks.max(-1), blocks.min(-1)
    # The value of largest magnitude lands on code 0, because the codes reach one step further on that side of zero.
    scales = (np.where(high > -low, high, low) / -middle).astype(dtype)
    divisors = np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    codes = np.clip(np.rint(blocks / divisors) + middle, 0, 2 * middle - 1).astype(np.uint8)
    return Blocks(bits, pack_nibbles(codes) if bits == 4 else codes, scales)


def offset_columns(inputs: int, form: Format) -> NDArray[np.int32]:
    """Return, for each column that `with_offsets_as_columns` adds, the block of inputs whose mean it multiplies."""
    blocks = inputs // form.block
    padded = np.minimum(np.arange(blocks + -blocks % form.block, dtype=np.int32), blocks - 1)
    return np.tile(padded, 8 // form.bits)


def with_offsets_as_columns(blocks: Blocks, form: Format, dtype: Any) -> Blocks:
    """Return blocks without offsets, for an input that is followed by the means of its own blocks.

    MatMulNBits has no offsets that every provider computes correctly. But an offset just multiplies the sum of its
    block's inputs, so it can be a weight of its own. It gets 8 bits, which at 4 bits takes two columns: the second
    holds what the first leaves over. Means stand in for the sums, which could overflow fp16.
    """
    assert blocks.offsets is not None
    rest = np.pad(blocks.offsets * form.block, ((0, 0), (0, -blocks.offsets.shape[1] % form.block)))
    parts = [blocks]
    for _ in range(8 // form.bits):
        parts.append(quantize(rest, form.bits, form.block, dtype))
        rest = rest - parts[-1].values()
    return Blocks(form.bits, np.hstack([part.codes for part in parts]), np.hstack([part.scales for part in parts]))
