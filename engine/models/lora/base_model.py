"""Find the projections in a model's graph that can take a LoRA adapter, and fit an adapter's matrices to them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from engine.models.confinement import shown
from engine.models.folder import GenaiFolder
from engine.models.graph_facts import attributes, outline
from engine.models.lora.matrices import PROJECTION, AdapterError, Lora, Pair, Place, input_name, parse_name
from engine.models.names import WITH_MEANS

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# What publishers append to the name of a copy of the same weights.
_PACKAGING = re.compile(
    r"([-_](onnx|directml|dml|cpu|cuda|gpu|hf|unsloth|bnb|awq|gptq|[48]bit|int[48]|fp16|bf16|gguf))+$"
)


@dataclass(frozen=True)
class Slot:
    """A projection in the graph that can take an adapter, with the widths of its input and its output."""

    inputs: int
    outputs: int
    dtype: Any
    names: tuple[str, str]  # the names of the graph inputs for A and B
    node: int | None = None  # the projection's index in the graph, if we have to add those inputs
    fixed_rank: int | None = None  # set if the graph's own inputs take only this rank
    required: bool = False  # the inputs have no default, so they need a value even with no adapter


@dataclass(frozen=True)
class Base:
    """A model as adapters see it: the slots that its graph offers them."""

    slots: dict[Place, Slot]
    widths: dict[str, int]  # the output widths of q_proj, k_proj and v_proj, which a fused projection joins

    @property
    def has_inputs(self) -> bool:
        """Whether the graph was exported with LoRA inputs, as Olive does. Such a graph is used as it is."""
        return any(slot.node is None for slot in self.slots.values())

    def fit(self, lora: Lora, name: str) -> Lora:
        """Return an adapter's matrices in this graph's layout and float type.

        If any of them does not fit, it raises an AdapterError that calls the adapter `name`.
        """
        routed: dict[Place, list[Pair]] = {}
        for place, pair in lora.items():
            for target, part in self._route(place, pair, name):
                routed.setdefault(target, []).append(part)
        fitted = {}
        for place, parts in routed.items():  # pairs that share a slot are joined, so their ranks add up
            slot, a, b = self.slots[place], np.hstack([p.a for p in parts]), np.vstack([p.b for p in parts])
            if (a.shape[0], b.shape[1]) != (slot.inputs, slot.outputs):
                raise _other_size(name, place, f"{a.shape[0]}×{b.shape[1]}", f"{slot.inputs}×{slot.outputs}")
            spare = (slot.fixed_rank or len(b)) - len(b)
            if spare < 0:
                raise AdapterError(
                    f"{name} has rank {len(b)}, but this model takes {slot.fixed_rank}. Use its plain base."
                )
            with np.errstate(over="ignore"):
                pair = Pair(
                    np.pad(a, ((0, 0), (0, spare))).astype(slot.dtype),
                    np.pad(b, ((0, spare), (0, 0))).astype(slot.dtype),
                )
            if not (np.isfinite(pair.a).all() and np.isfinite(pair.b).all()):
                raise AdapterError(
                    f"The weights of {name} overflow this model's float type. Run it at fp32 on the CPU."
                )
            fitted[place] = pair
        return fitted

    def tensors(self, fitted: Lora) -> dict[str, Any]:
        """Return the values for the graph's LoRA inputs: the fitted matrices, and zeros for other required ones."""
        zeros = {place: zero_pair(slot, slot.fixed_rank or 1) for place, slot in self.slots.items() if slot.required}
        return {
            name: matrix
            for place, pair in (zeros | fitted).items()
            for name, matrix in zip(self.slots[place].names, pair, strict=True)
        }

    def _route(self, place: Place, pair: Pair, name: str) -> list[tuple[Place, Pair]]:
        """Return the slots that one pair of an adapter's matrices belongs in, each with its share of that pair.

        The adapter and the graph may each keep q, k and v (or gate and up) fused or apart, so a pair may have to be
        padded or split.
        """
        if place in self.slots:
            return [(place, pair)]
        for fused, parts in _FUSED.items():
            whole, width = Place(place.layer, fused), pair.b.shape[1]
            if place.module in parts and whole in self.slots:
                widths = [self.widths.get(part, self.slots[whole].outputs // 2) for part in parts]
                index = parts.index(place.module)
                if width != widths[index]:
                    raise _other_size(name, place, f"{width} outputs", str(widths[index]))
                return [
                    (whole, Pair(pair.a, np.pad(pair.b, ((0, 0), (sum(widths[:index]), sum(widths[index + 1 :]))))))
                ]
            targets = [Place(place.layer, part) for part in parts]
            if place.module == fused and all(target in self.slots for target in targets):
                edges = np.cumsum([self.slots[target].outputs for target in targets])[:-1]
                return [(t, Pair(pair.a, b)) for t, b in zip(targets, np.split(pair.b, edges, axis=1), strict=True)]
        kind = "LoRA input" if self.has_inputs else "projection"
        raise AdapterError(f"{name} changes {place}, but this model has no such {kind}. Choose its own base model.")


def zero_pair(slot: Slot, rank: int) -> Pair:
    """Return matrices for a slot that leave the projection's result unchanged."""
    return Pair(np.zeros((slot.inputs, rank), slot.dtype), np.zeros((rank, slot.outputs), slot.dtype))


def other_base_notice(adapter: str, trained_on: str | None, model: str | None) -> str | None:
    """Return a warning if an adapter names another base model than the repository `model`.

    It is no reason to refuse the adapter: the name may be a path on the trainer's disk, or another spelling.
    """
    if not (trained_on and model):
        return None
    lasts = (re.split(r"[\\/]", text.rstrip("\\/"))[-1].lower() for text in (trained_on, model))
    if len({_PACKAGING.sub("", last).removeprefix("meta-") for last in lasts}) == 1:
        return None
    return (
        f"{adapter} was trained on {shown(trained_on)}, and this model is {model}. Their shapes fit, so it can be "
        "used. If the replies make no sense, choose the adapter's own base model."
    )


def open_base(folder: GenaiFolder) -> Base:
    """Find a model's slots: its graph's own LoRA inputs if it has any, and otherwise its projections."""
    decoder = folder.config.model.decoder
    kv_width = decoder.head_size * decoder.kv_heads
    widths = {"q_proj": decoder.head_size * decoder.num_attention_heads, "k_proj": kv_width, "v_proj": kv_width}
    graph = outline(folder.graph_path).graph
    return Base(_existing_slots(graph) or _projection_slots(graph), widths)


def _existing_slots(graph: onnx.GraphProto) -> dict[Place, Slot]:
    """Return a slot for each pair of LoRA inputs that the graph was exported with."""
    defaults = {tensor.name for tensor in graph.initializer}
    sides: dict[Place, dict[str, onnx.ValueInfoProto]] = {}
    for value in graph.input:
        if parsed := parse_name(value.name):
            sides.setdefault(parsed[0], {})[parsed[1]] = value
    slots = {}
    for place, found in sides.items():
        if len(found) == 2:
            a, b = found["A"], found["B"]
            inputs, rank = (dimension.dim_value for dimension in a.type.tensor_type.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(a.type.tensor_type.elem_type)
            outputs = b.type.tensor_type.shape.dim[1].dim_value
            slots[place] = Slot(inputs, outputs, dtype, (a.name, b.name), None, rank or None, a.name not in defaults)
    return slots


def _projection_slots(graph: onnx.GraphProto) -> dict[Place, Slot]:
    """Return a slot for each attention or MLP projection, which is recognised by its node's or its weight's name."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    cache = (value for value in graph.input if value.name.startswith("past"))
    dtype = helper.tensor_dtype_to_np_dtype(next(cache, graph.output[0]).type.tensor_type.elem_type)
    slots = {}
    for index, node in enumerate(graph.node):
        if node.op_type == "DequantizeLinear" and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        if node.op_type not in ("MatMul", "MatMulNBits") or "lora" in node.name.lower():
            continue
        match = PROJECTION.search(node.name) or PROJECTION.search(node.input[1])
        size = (
            (attributes(node)["K"], attributes(node)["N"])
            if node.op_type == "MatMulNBits"
            else shapes.get(node.input[1])
        )
        if match and size and len(size) == 2:
            place, own_width = Place(int(match[1]), match[2]), re.search(rf"{WITH_MEANS}(\d+)", node.input[0])
            inputs = int(own_width[1]) if own_width else size[0]
            slots[place] = Slot(inputs, size[1], dtype, (input_name(place, "A"), input_name(place, "B")), index)
    return slots


def _other_size(name: str, place: Place, found: str, wanted: str) -> AdapterError:
    return AdapterError(
        f"{name} was trained for a model of another shape: its {place} has {found}, and this model's has {wanted}. "
        "Choose its own base model."
    )
