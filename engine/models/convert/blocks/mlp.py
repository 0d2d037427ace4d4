"""The part of a layer that works on each token by itself: a gated MLP, or a mixture of them."""

from typing import Any

import numpy as np

from engine.models.convert.blocks.parts import Parts
from engine.models.convert.config import UnsupportedFeatureError
from engine.models.convert.description import Experts, GatedMlp
from engine.models.convert.quantising import Format
from engine.models.convert.tensor import MismatchError, Tensor, joined
from engine.models.names import MICROSOFT

_BLOCK = 32


def gated_mlp(parts: Parts, layer: int, mlp: GatedMlp, x: str) -> str:
    name, module = f"/model/layers.{layer}/mlp", f"model.layers.{layer}.mlp"
    gate, up = (
        parts.linear(f"{name}/{part}", x, {f"{module}.{part}": mlp.width}, parts.width)
        for part in ("gate_proj", "up_proj")
    )
    x = parts.graph.op("Mul", f"{name}/Mul", [parts.activate(f"{name}/act_fn", gate, mlp.activation), up])
    return parts.linear(f"{name}/down_proj", x, {f"{module}.down_proj": parts.width}, mlp.width)


def experts(parts: Parts, layer: int, mixture: Experts, x: str) -> str:
    """Add a mixture of experts. Its operator takes one matrix with gate and up interleaved, and one for down."""
    name, module = f"/model/layers.{layer}/moe", f"model.layers.{layer}.mlp"
    op, count, inner, outer = parts.graph.scope(name), mixture.count, mixture.width, parts.width
    if mixture.used > count:
        raise MismatchError(f"it uses {mixture.used} of its {count} experts")
    scores = op(
        "Reshape", parts.linear(f"{name}/router", x, {f"{module}.router": count}, outer, exact=True), [-1, count]
    )
    gate, up = (parts.take(f"{module}.experts.{part}_proj.weight", count, inner, outer) for part in ("gate", "up"))
    first = joined([gate, up], 2 * gate.height, lambda rows: (rows % 2, rows // 2))
    second = parts.take(f"{module}.experts.down_proj.weight", count, outer, inner)
    form, operands = _format(parts, first, second), [x, scores]
    for part, weight, biased in ("fc1", first, ("gate", "up")), ("fc2", second, ("down",)):
        stem, height = f"{module}.experts.{part}", weight.height // count
        if form:
            operands += [slot.name for slot in parts.quantised(stem, [weight], form, experts=count)]
        else:
            operands.append(parts.graph.table(stem, parts.dtype, (count, height, weight.shape[-1]), weight.floats))
        operands.append(
            _bias(parts, f"{stem}.bias", [f"{module}.experts.{each}_proj.bias" for each in biased], count, height)
        )
    settings: dict[str, Any] = {"expert_weight_bits": form.bits, "block_size": form.block} if form else {}
    y = op(
        "QMoE" if form else "MoE",
        *operands,
        domain=MICROSOFT,
        k=mixture.used,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=mixture.sharpness,
        activation_beta=mixture.shift,
        swiglu_limit=mixture.limit or 6e4,
        **settings,
    )
    if mixture.normalises:
        return y
    shares, used = op("Softmax", scores, axis=1), parts.graph.integers(mixture.used)
    chosen = parts.graph.op("TopK", f"{name}/TopK", [shares, used], [f"{name}/chosen", f"{name}/chosen_at"])
    return op("Mul", y, op("ReduceSum", chosen, [1]))


def _format(parts: Parts, first: Tensor, second: Tensor) -> Format | None:
    """Return the one format of both matrices, or None for floats. Only plain 4-bit blocks keep their own codes."""
    forms = {parts.format_of(weight, parts.bits) for weight in (first, second)}
    if forms == {None} and not parts.layout.half:  # only the CPU has the operator for floats
        return None
    if first.shape[-1] % _BLOCK or second.shape[-1] % _BLOCK:
        raise UnsupportedFeatureError(f"the widths of its experts are not multiples of {_BLOCK}")
    return Format(4 if forms == {Format(4, _BLOCK)} else parts.layout.expert_bits, _BLOCK)


def _bias(parts: Parts, name: str, sources: list[str], count: int, height: int) -> str:
    if sources[0] not in parts.tensors:
        return ""
    biases = [parts.take(source, count, height // len(sources)) for source in sources]
    return parts.graph.weight(name, parts.dtype, (count, height), lambda: np.stack([b.values() for b in biases], -1))
