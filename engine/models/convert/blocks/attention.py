"""Attention with a KV cache. Every layer is one GroupQueryAttention node, whatever it needs before and after that."""

import functools
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from engine.models.convert.blocks.inputs import Inputs
from engine.models.convert.blocks.parts import Parts
from engine.models.convert.description import Attention
from engine.models.convert.rotary import Rotary
from engine.models.names import MICROSOFT, ROTARY_TABLES, SEES_WHOLE_IMAGE, SHORT_TABLE, TABLE_PADDING
from engine.shared_types import FedInput, LoopInput


class AttentionBlocks:
    """Builds a decoder's attention layers, which share their rotary tables."""

    def __init__(self, parts: Parts, inputs: Inputs, attentions: list[Attention], positions: int) -> None:
        self._parts, self._graph, self._inputs, self._positions = parts, parts.graph, inputs, positions
        rotaries = dict.fromkeys(attention.rotary for attention in attentions if attention.rotary)
        self._operands = {rotary: self._tables(rotary, index) for index, rotary in enumerate(rotaries)}
        self._new_keys_and_values: dict[int, list[str]] = {}
        self._growths: dict[tuple[float, int], str] = {}

    def build(self, layer: int, attention: Attention, x: str) -> str:
        parts, name, module = self._parts, f"/model/layers.{layer}/attn", f"model.layers.{layer}.self_attn"
        fuses = parts.layout.fused and attention.is_plain
        operands, gate = self._project(layer, attention, x, fuses=fuses)
        owner = layer if attention.shares_layer is None else attention.shares_layer
        operands += [*self._caches("past_key_values", owner), *self._inputs.lengths]
        rotates = fuses and attention.rotary is not None
        operands += self._operands[attention.rotary][1:] if rotates and attention.rotary else []
        if attention.has_sinks:
            operands += [
                *[""] * (11 - len(operands)),
                parts.vector(f"{module}.sinks.weight", attention.heads, parts.dtype),
            ]
        extras: dict[str, Any] = {"local_window_size": attention.window} if attention.window else {}
        y = self._graph.op(
            "GroupQueryAttention",
            f"{name}/GroupQueryAttention",
            operands,
            [f"{name}/output_0", *self._caches("present", layer)],
            domain=MICROSOFT,
            doc_string=SEES_WHOLE_IMAGE if attention.sees_whole_image else None,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=attention.scale,
            do_rotary=int(rotates),
            **extras,
        )
        self._declare(self._graph.outputs, "present", layer, attention, "total_sequence_length")
        if owner == layer:
            self._declare(self._graph.inputs, "past_key_values", layer, attention, "past_sequence_length")
        width = attention.heads * attention.head_size
        if gate:
            op = self._graph.scope(f"{name}/gate")
            y = op(
                "Reshape", op("Mul", op("Reshape", y, [0, 0, attention.heads, -1]), op("Sigmoid", gate)), [0, 0, width]
            )
        return parts.linear(f"{name}/o_proj", y, {f"{module}.o_proj": parts.width}, width)

    def _project(self, layer: int, attention: Attention, x: str, *, fuses: bool) -> tuple[list[str], str | None]:
        """Return the queries, the keys and the values, and any gate. With `fuses`, they are not rotated yet.

        A layer that shares another's cache gets that one's new keys and values, and stores them a second time.
        """
        parts, name, module = self._parts, f"/model/layers.{layer}/attn", f"model.layers.{layer}.self_attn"
        heads, size = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}, attention.head_size
        modules = {f"{module}.{part}_proj": count * size for part, count in heads.items()}
        weight = parts.tensors.get(f"{module}.q_proj.weight")
        form = weight and parts.format_of(weight, parts.bits)
        has_own_kernel = parts.layout.fuses_4_bit_qkv and form and form.bits == 4 and not form.has_offsets
        if fuses and not attention.norms_qk and not has_own_kernel and parts.can_pack(list(modules)):
            return [parts.linear(f"{name}/qkv_proj", x, modules, parts.width), "", ""], None

        def project(part: str, width: int) -> str:
            return parts.linear(f"{name}/{part}_proj", x, {f"{module}.{part}_proj": width}, parts.width)

        own = "q" if attention.shares_layer is not None else "qk" if attention.uses_k_as_v else "qkv"
        doubled = "q" if attention.gate == "in q_proj" else None
        qkv = {part: project(part, heads[part] * size * (1 + (part == doubled))) for part in own}
        gate, op = None, self._graph.scope(name)
        if doubled:
            both, halves = op("Reshape", qkv["q"], [0, 0, attention.heads, 2 * size]), [f"{name}/query", f"{name}/gate"]
            self._graph.op("Split", f"{name}/Split", [both, self._graph.integers(size, size)], halves, axis=3)
            qkv["q"], gate = op("Reshape", halves[0], [0, 0, -1]), halves[1]
        elif attention.gate:
            gate = op("Reshape", project("g", attention.heads), [0, 0, -1, 1])
        if "k" in qkv and attention.norms_v:
            values = qkv.get("v", qkv["k"])
            qkv["v"] = parts.norm_heads(f"{module}.v_norm", values, attention.kv_heads, size, has_gain=False)
        for part in own[:2]:
            if attention.norms_qk:
                qkv[part] = parts.norm_heads(f"{module}.{part}_norm", qkv[part], heads[part], size)
            if attention.rotary and not fuses:
                qkv[part] = self._rotate(f"{name}/{part}_rotary", qkv[part], attention.rotary, heads[part], size)
        if attention.query_growth:
            qkv["q"] = op("Mul", qkv["q"], self._growth(*attention.query_growth))
        if attention.shares_layer is None:
            self._new_keys_and_values[layer] = [qkv["k"], qkv["v"]]
        shared = self._new_keys_and_values[layer if attention.shares_layer is None else attention.shares_layer]
        return [qkv["q"], *shared], gate

    def _rotate(self, name: str, x: str, rotary: Rotary, heads: int, head_size: int) -> str:
        partial: dict[str, Any] = (
            {"num_heads": heads, "rotary_embedding_dim": rotary.size} if rotary.size < head_size else {}
        )
        rows, *tables = self._operands[rotary]
        return self._graph.op(
            "RotaryEmbedding", name, [x, rows or self._inputs.position_ids, *tables], domain=MICROSOFT, **partial
        )

    def _tables(self, rotary: Rotary, index: int) -> list[str]:
        """Return each token's row in the tables, or "" if that is its position, and the cosines and the sines."""
        dtype, pairs, tables = self._parts.dtype, rotary.size // 2, []
        for stem, function in zip(ROTARY_TABLES, (np.cos, np.sin), strict=True):
            name = f"{stem}.{index}" if index else stem
            tables.append(
                self._graph.table(name, dtype, (self._positions, pairs), functools.partial(rotary.table, function))
            )
            if rotary.short_divisors:
                shape = min(self._positions, rotary.trained_length) + TABLE_PADDING, pairs
                self._graph.table(
                    name + SHORT_TABLE, dtype, shape, functools.partial(rotary.table, function, is_short=True)
                )
        if not rotary.has_axes:
            return ["", *tables]
        # Each token has a position on three axes, and gets a row of its own, in which each pair follows its axis.
        op = self._graph.scope("/rotary")
        shifts = self._inputs.declare(FedInput.SHIFTS, TensorProto.INT32, 1, "sequence_length", 3)
        places = op("Add", op("Reshape", LoopInput.POSITIONS, [-1, 1]), op("Reshape", shifts, [-1, 3]))
        follows = (np.arange(3)[:, None] == rotary.axes()).astype(dtype)
        own = [op("ReduceSum", op("Mul", op("Gather", table, places), follows), [1], keepdims=0) for table in tables]
        return [op("Cast", op("Reshape", self._inputs.offsets, [1, -1]), to=TensorProto.INT64), *own]

    def _growth(self, factor: float, period: int) -> str:
        if (factor, period) not in self._growths:
            table = self._graph.table(
                "query_growth", self._parts.dtype, (self._positions, 1), lambda at: 1 + factor * np.log1p(at // period)
            )
            self._growths[factor, period] = self._graph.scope("/growth")("Gather", table, LoopInput.POSITIONS)
        return self._growths[factor, period]

    def _declare(self, among: list[Any], prefix: str, layer: int, attention: Attention, length: str) -> None:
        shape = self._inputs.batch, attention.kv_heads, length, attention.head_size
        among += [helper.make_tensor_value_info(name, self._parts.kind, shape) for name in self._caches(prefix, layer)]

    def _caches(self, prefix: str, layer: int) -> list[str]:
        return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]
