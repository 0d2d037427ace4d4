"""The one form into which every LoRA adapter is read, whichever tool made it.

An adapter is a pair of matrices for each projection that it changes. With x as the input and W as the model's own
weights, the projection computes xW + (xA)B. The adapter's scale is already multiplied into B.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import UserError

# Tools spell the same projection as self_attn.q_proj, attn.q_proj or attn/q_proj.
PROJECTION = re.compile(r"layers[./](\d+)[./](?:self_attn|attn|mlp)[./]([a-z_]+?_proj)(?=[./]|$)")
# The layers of a vision or audio tower are numbered and named like the decoder's, and must not be taken for them.
_MATRIX = re.compile(
    rf"(?!.*(?:vision|visual|audio))(?:^|.*\.){PROJECTION.pattern}\.lora_([AB])(?:\.default|\.MatMul)?\.weight"
)


class Place(NamedTuple):
    """Identifies one projection in a model, such as q_proj in layer 3."""

    layer: int
    module: str

    def __str__(self) -> str:
        return f"layer {self.layer} {self.module}"


class Pair(NamedTuple):
    """The two low-rank matrices with which an adapter changes one projection."""

    a: NDArray[Any]  # inputs × rank
    b: NDArray[Any]  # rank × outputs


Lora = dict[Place, Pair]


class AdapterError(UserError):
    """The adapter cannot be applied whole, so it is not applied at all."""


def parse_name(name: str) -> tuple[Place, str] | None:
    """Return the place and the side ("A" or "B") that a tensor's name means in any tool's spelling, or None."""
    match = _MATRIX.fullmatch(name)
    return (Place(int(match[1]), match[2]), match[3]) if match else None


def input_name(place: Place, side: str) -> str:
    """Return our own name for a LoRA matrix, which is used for graph inputs and in the store."""
    block = "mlp" if place.module in ("gate_proj", "up_proj", "gate_up_proj", "down_proj") else "attn"
    return f"model.layers.{place.layer}.{block}.{place.module}.lora_{side}.MatMul.weight"


def pair_up(tensors: dict[str, NDArray[Any]], source: object) -> Lora:
    """Check named matrices and group them into fp32 pairs, or raise an AdapterError that names `source`.

    The matrices must already be oriented as in a Pair.
    """
    sides: dict[Place, dict[str, NDArray[Any]]] = {}
    for name, tensor in tensors.items():
        parsed = parse_name(name)
        if parsed is None:
            raise AdapterError(
                f"{source} holds {name}, which is not a plain LoRA matrix of the decoder's attention or MLP. "
                "DML Chat could apply only part of the adapter, so merge it into the model instead."
            )
        sides.setdefault(parsed[0], {})[parsed[1]] = tensor.astype(np.float32)
    if not sides:
        raise AdapterError(f"{source} holds no weights. Export the adapter again.")
    for place, found in sides.items():
        a, b = found.get("A"), found.get("B")
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or not 0 < a.shape[1] == b.shape[0]:
            raise AdapterError(f"In {source}, the two matrices of {place} do not belong together. Export it again.")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise AdapterError(f"In {source}, {place} holds NaN or infinite values. Its training diverged.")
    return {place: Pair(found["A"], found["B"]) for place, found in sorted(sides.items())}


def named_tensors(lora: Lora) -> dict[str, NDArray[Any]]:
    """Return an adapter's matrices by their names. This is the reverse of `pair_up`."""
    return {
        input_name(place, side): matrix for place, pair in lora.items() for side, matrix in zip("AB", pair, strict=True)
    }
