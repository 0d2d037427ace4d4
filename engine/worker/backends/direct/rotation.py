"""Make the 8-bit weights of the CPU's quick prefill. engine.models.loop.quick_prefill says why they are rotated."""

from typing import Any

import numpy as np

from engine.shared_types import ROTATION, ROTATION_SIZE, Loop, RotatedWeight
from engine.worker.backends.direct.runner import read_stored

_ROWS_AT_ONCE = 128  # so that the work stays in the processor's cache


def largest_code(saturation_test: Any) -> int:
    """Without VNNI, an x86 processor adds pairs of products in 16 bits, so weights must leave their top bit unused."""
    (sums,) = saturation_test.run(None, {"a": np.full((32, 64), 255, np.uint8), "b": np.full((64, 32), 127, np.int8)})
    return 127 if (sums == 64 * 255 * 127).all() else 63


def rotated_weights(loop: Loop, limit: int) -> dict[str, Any]:
    """Return the values of the tensors that the graph "chunk" lacks, by their names."""
    rotation = np.ones((1, 1), np.float32)  # a Hadamard matrix
    while len(rotation) < ROTATION_SIZE:
        rotation = np.block([[rotation, rotation], [rotation, -rotation]]) / np.float32(2**0.5)
    tensors = {ROTATION: rotation}
    for weight in loop.rotated:
        tensors[weight.name], tensors[f"{weight.name}/scales"] = _rotate(loop, weight, rotation, limit)
    return tensors


def _rotate(loop: Loop, weight: RotatedWeight, rotation: Any, limit: int) -> tuple[Any, Any]:
    codes, outputs = read_stored(loop, weight.codes), weight.codes.shape[0]
    codes = codes.reshape(outputs, -1)
    scales = read_stored(loop, weight.scales).reshape(outputs, -1, 1)
    result, steps = np.empty((codes.shape[1] * 8 // weight.bits, outputs), np.int8), np.empty(outputs, np.float32)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part = np.stack([codes[rows] & 15, codes[rows] >> 4], -1) if weight.bits == 4 else codes[rows]
        values = (part.reshape(*scales[rows].shape[:2], -1) - np.float32(2 ** (weight.bits - 1))) * scales[rows]
        values = (values.reshape(-1, ROTATION_SIZE) @ rotation).reshape(len(part), -1)
        steps[rows] = abs(values).max(1) / limit + 1e-20
        result[:, rows] = np.rint(values / steps[rows, None]).astype(np.int8).T
    return result, steps
