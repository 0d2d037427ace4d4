"""Unpack the quantised types of a GGUF file into Blocks, with the file's own codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.models.convert.quantising import Blocks, Bytes, Floats, Format, pack_nibbles
from engine.models.gguf.header import TYPES

# Each decoder takes one of the file's blocks in each row. It returns codes from 0 up, their scales, and any minima.
_Decoded = tuple[NDArray[Any], NDArray[Any], Floats | None]
_IQ4_CODES = np.array([1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241], np.uint8)
_FP4_CODES = (128 + np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()).astype(np.uint8)  # twice each value


def _half(data: Bytes, at: int) -> Floats:
    return data[:, at : at + 2].view("<f2").astype(np.float32)


def _planes(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpack fields of `bits`. Each `run` of bytes holds its first fields in the lowest bits, and so on upwards."""
    runs = np.ascontiguousarray(data).view(f"V{run}")  # whole runs are moved at once, which is several times faster
    fields = np.empty((*runs.shape, 8 // bits), runs.dtype)
    for plane in range(8 // bits):
        fields[..., plane] = (runs.view(np.uint8) >> plane * bits & (1 << bits) - 1).view(runs.dtype)
    return fields.reshape(len(data), -1).view(np.uint8)


def _five_bits(low: Bytes, high: Bytes) -> NDArray[Any]:
    return _planes(low, 4, 16) | np.unpackbits(high, axis=1, bitorder="little") << 4


def _scales_and_minima(data: Bytes) -> tuple[Floats, Floats]:
    """Q4_K and Q5_K have eight of each, in six bits. The last four take their top bits from the first four's bytes."""
    first, shared = np.ascontiguousarray(data[:, 4:12]), data[:, 12:16]
    last = np.hstack([shared & 15, shared >> 4]) | first >> 6 << 4
    first &= 63
    scales, minima = np.hstack([first[:, :4], last[:, :4]]), np.hstack([first[:, 4:], last[:, 4:]])
    return _half(data, 0) * scales, -_half(data, 2) * minima


def _q2_k(data: Bytes) -> _Decoded:
    return _planes(data[:, 16:80], 2, 32), _half(data, 80) * (data[:, :16] & 15), -_half(data, 82) * (data[:, :16] >> 4)


def _q3_k(data: Bytes) -> _Decoded:
    codes = _planes(data[:, 32:96], 2, 32) | _planes(data[:, :32], 1, 32) << 2
    steps = _planes(data[:, 96:104], 4, 8) | _planes(data[:, 104:108], 2, 4) << 4
    return codes + 4, _half(data, 108) * (steps.view(np.int8) - 32), None


def _q5_k(data: Bytes) -> _Decoded:
    return _planes(data[:, 48:], 4, 32) | _planes(data[:, 16:48], 1, 32) << 4, *_scales_and_minima(data)


def _q6_k(data: Bytes) -> _Decoded:
    """Blocks of 16 take the CPU half as long again as blocks of 32, so each two are joined, in 8 bits.

    The block with the larger scale stays exact, and the other is rounded to a quarter of that one's step.
    """
    codes = (_planes(data[:, :128], 4, 64) | _planes(data[:, 128:192], 2, 32) << 4).view(np.int8) - 32
    steps = data[:, 192:208].view(np.int8).astype(np.float32).reshape(-1, 2)
    larger = np.where(abs(steps[:, 0]) >= abs(steps[:, 1]), steps[:, 0], steps[:, 1])[:, None]
    ratios = np.rint(steps * 1024 / np.where(larger == 0, 1, larger)).clip(-1019, 1024).astype(np.int16)
    wide = codes.ravel().astype(np.int16)
    wide *= ratios.repeat(16)
    wide += 128
    return (wide >> 8).astype(np.uint8) ^ 128, _half(data, 208) * larger.reshape(len(data), -1) / 4, None


def _iq4_xs(data: Bytes) -> _Decoded:
    steps = _planes(data[:, 4:8], 4, 1) | _planes(data[:, 2:4], 2, 1) << 4
    return _IQ4_CODES[_planes(data[:, 8:], 4, 16)], _half(data, 0) * (steps.view(np.int8) - 32), None


def _mxfp4(data: Bytes) -> _Decoded:
    return _FP4_CODES[_planes(data[:, 1:], 4, 16)], np.ldexp(np.float32(1), data[:, :1].astype(np.int32) - 128), None


# For each type: what it becomes, its decoder, and for a type with minima the middle of its codes.
_TYPES: dict[str, tuple[Format, Callable[[Any], _Decoded], int]] = {
    "Q4_0": (Format(4, 32), lambda data: (_planes(data[:, 2:], 4, 16), _half(data, 0), None), 0),
    "Q4_1": (Format(4, 32, True), lambda data: (_planes(data[:, 4:], 4, 16), _half(data, 0), _half(data, 2)), 8),
    "Q5_0": (Format(8, 32), lambda data: (_five_bits(data[:, 6:], data[:, 2:6]) + 112, _half(data, 0), None), 0),
    "Q5_1": (
        Format(8, 32, True),
        lambda data: (_five_bits(data[:, 8:], data[:, 4:8]), _half(data, 0), _half(data, 2)),
        16,
    ),
    "Q8_0": (Format(8, 32), lambda data: (data[:, 2:] ^ 128, _half(data, 0), None), 0),
    "Q2_K": (Format(4, 16, True), _q2_k, 2),
    "Q3_K": (Format(4, 16), _q3_k, 0),
    "Q4_K": (Format(4, 32, True), lambda data: (_planes(data[:, 16:], 4, 32), *_scales_and_minima(data)), 8),
    "Q5_K": (Format(8, 32, True), _q5_k, 16),
    "Q6_K": (Format(8, 32), _q6_k, 0),
    "IQ4_NL": (Format(8, 32), lambda data: (_IQ4_CODES[_planes(data[:, 2:], 4, 16)], _half(data, 0), None), 0),
    "IQ4_XS": (Format(8, 32), _iq4_xs, 0),
    "MXFP4": (Format(8, 32), _mxfp4, 0),
}
FORMATS = {kind: form for kind, (form, _, _) in _TYPES.items()}


def unpack(kind: str, rows: Bytes) -> Blocks:
    """Return rows of the type `kind` as Blocks in the format `FORMATS[kind]`."""
    form, decode, middle = _TYPES[kind]
    codes, scales, minima = decode(rows.reshape(-1, TYPES[kind][2]))
    scales, offsets = scales.reshape(len(rows), -1), None
    if minima is not None:  # centred codes keep the offsets small, so that rounding those costs next to nothing
        offsets = minima.reshape(scales.shape) + middle * scales
        codes += (1 << (form.bits - 1)) - middle
    packed = pack_nibbles(codes) if form.bits == 4 else codes
    return Blocks(form.bits, packed.reshape(*scales.shape, -1), scales, offsets)
