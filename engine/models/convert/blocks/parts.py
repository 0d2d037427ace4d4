"""The parts that all blocks use: linear layers and norms, in one provider's layout and at one precision.

Nodes are named as the runtime's own builder names them. Most methods take and return the names of tensors in the graph.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from engine.models.convert import quantising
from engine.models.convert.description import Activation
from engine.models.convert.graph import GraphWriter, Slot
from engine.models.convert.quantising import Format
from engine.models.convert.tensor import Rows, Tensor, Tensors, take
from engine.models.names import MICROSOFT, WITH_MEANS, Precision
from engine.providers.layout import Layout

_BITS: dict[Precision | None, int] = {"int8": 8, "int4": 4}


class Parts:
    """Adds linear layers and norms to a graph, and takes their weights out of `tensors`.

    `precision` applies to weights that the file has not quantised, and fp32 also undoes the file's quantisation.
    A `wide` graph computes its norms and its residual in fp32, even where its other activations are in fp16.
    """

    def __init__(
        self,
        graph: GraphWriter,
        tensors: Tensors,
        layout: Layout,
        precision: Precision | None,
        *,
        width: int,
        epsilon: float,
        wide: bool,
    ) -> None:
        self.graph, self.tensors, self.layout, self.width, self.epsilon = graph, dict(tensors), layout, width, epsilon
        self.bits, self._dequantises = _BITS.get(precision), precision == "fp32"
        self.dtype: Any = np.float16 if layout.half else np.float32
        self.kind = TensorProto.FLOAT16 if layout.half else TensorProto.FLOAT
        self.is_wide = layout.half and (wide or not layout.fused)
        self.norm_dtype = np.float32 if self.is_wide else self.dtype
        self._with_means: set[str] = set()

    def take(self, name: str, *shape: int) -> Tensor:
        return take(self.tensors, name, *shape)

    def vector(self, name: str, size: int, dtype: Any) -> str:
        return self.graph.weight(name, dtype, (size,), self.take(name, size).values)

    def to_float32(self, name: str, x: str) -> str:
        return self.graph.op("Cast", name, [x], to=TensorProto.FLOAT) if self.layout.half else x

    def from_float32(self, name: str, x: str) -> str:
        return self.graph.op("Cast", name, [x], to=self.kind) if self.layout.half else x

    def widened(self, name: str, x: str) -> str:
        """Return an activation in the type of the norms and the residual."""
        return self.to_float32(name, x) if self.is_wide else x

    def narrowed(self, name: str, x: str) -> str:
        return self.from_float32(name, x) if self.is_wide else x

    def format_of(self, tensor: Tensor, bits: int | None) -> Format | None:
        """Return how a matrix is stored, or None for floats. Rows that make no even blocks are not quantised."""
        if tensor.format and not self._dequantises:
            return tensor.format
        block = bits and self.layout.block_size(bits, self.width, tensor.shape[-1])
        return Format(bits, block) if bits and block else None

    def can_pack(self, modules: Sequence[str]) -> bool:
        """Return whether these modules' weights can be stored as one matrix."""
        weights = (self.tensors.get(f"{module}.weight") for module in modules)
        return len({weight and self.format_of(weight, self.bits) for weight in weights}) == 1

    def linear(self, name: str, x: str, modules: dict[str, int], inputs: int, *, exact: bool = False) -> str:
        """Add a linear layer, with its bias if it has one. An `exact` one is not quantised any further.

        `modules` maps each of the model's modules to its output width. Several are packed into one matrix.
        """
        weights = [self.take(f"{module}.weight", width, inputs) for module, width in modules.items()]
        y = self.product(name, x, weights, self.format_of(weights[0], None if exact else self.bits))
        if not any(f"{module}.bias" in self.tensors for module in modules):
            return y
        biases = [self.take(f"{module}.bias", width) for module, width in modules.items()]
        bias = self.graph.weight(
            f"{dotted(name)}.Add.bias",
            self.dtype,
            (sum(modules.values()),),
            lambda: np.concatenate([each.values() for each in biases]),
        )
        return self.graph.op("Add", f"{name}/Add", [y, bias])

    def product(self, name: str, x: str, weights: list[Tensor], form: Format | None, output: str | None = None) -> str:
        """Add the product of `x` with matrices that have a row for each output."""
        stem, inputs = f"{dotted(name)}.MatMul.weight", weights[0].shape[-1]
        if form:
            slots = self.quantised(stem, weights, form)
            return self.quantised_product(name, self._for_offsets(x, inputs, form), slots, form, output)
        slot = self.graph.reserve(stem, self.dtype, (inputs, sum(each.height for each in weights)), is_transposed=True)
        first = 0
        for weight in weights:
            self.graph.fill([slot], first, weight.height, inputs, lambda rows, weight=weight: [weight.floats(rows)])  # type: ignore[misc]
            first += weight.height
        return self.graph.op("MatMul", f"{name}/MatMul", [x, slot.name], [output] if output else [])

    def quantised(self, stem: str, weights: list[Tensor], form: Format, *, experts: int = 0) -> list[Slot]:
        """Store matrices one below the other, and return their codes and their scales. `experts` adds a first axis."""
        inputs, height = weights[0].shape[-1], sum(weight.height for weight in weights)
        blocks = (inputs + form.has_offsets * len(quantising.offset_columns(inputs, form))) // form.block
        rows, block_bytes = (experts, height // experts) if experts else (height,), form.block * form.bits // 8
        codes = (*rows, blocks * block_bytes) if experts else (*rows, blocks, block_bytes)
        slots = [
            self.graph.reserve(f"{stem}_Q{form.bits}", np.uint8, codes),
            self.graph.reserve(f"{stem}_scales", self.dtype, (*rows, blocks)),
        ]
        first = 0
        for weight in weights:

            def produce(rows: Rows, weight: Tensor = weight) -> list[NDArray[Any]]:
                made = weight.blocks(rows, form, self.dtype)
                made = quantising.with_offsets_as_columns(made, form, self.dtype) if form.has_offsets else made
                return [made.codes, made.scales]

            self.graph.fill(slots, first, weight.height, inputs, produce)
            first += weight.height
        return slots

    def quantised_product(self, name: str, x: str, slots: list[Slot], form: Format, output: str | None = None) -> str:
        height, blocks = slots[1].shape
        sizes: dict[str, Any] = {"K": blocks * form.block, "N": height, "bits": form.bits, "block_size": form.block}
        if self.layout.int8_arithmetic:
            sizes["accuracy_level"] = 4
        operands, outputs = [x, *(slot.name for slot in slots)], [output] if output else []
        return self.graph.op("MatMulNBits", f"{name}/MatMul", operands, outputs, domain=MICROSOFT, **sizes)

    def _for_offsets(self, x: str, inputs: int, form: Format) -> str:
        """Append to `x` the means that offsets multiply: see `with_offsets_as_columns`. Products of `x` share them."""
        if not form.has_offsets:
            return x
        if (joined := f"{x}{WITH_MEANS}{inputs}/{form.bits}_{form.block}") not in self._with_means:
            op, columns = self.graph.scope(f"/means/{len(self._with_means)}"), quantising.offset_columns(inputs, form)
            means = op("ReduceMean", op("Reshape", x, [0, 0, inputs // form.block, form.block]), axes=[-1], keepdims=0)
            copies, spare = divmod(len(columns), inputs // form.block)
            order = self.graph.constant(f"mean_columns_{inputs}_{form.bits}_{form.block}", columns)
            is_even = copies == 8 // form.bits and not spare
            op(
                "Concat",
                x,
                *([means] * copies if is_even else [op("Gather", means, order, axis=2)]),
                axis=2,
                output=joined,
            )
            self._with_means.add(joined)
        return joined

    def norm(self, name: str, x: str, gain: str, epsilon: float | None = None) -> str:
        """Add an RMS norm over the last axis: one fused operator if the layout allows it, and otherwise plain ones."""
        op, own = self.graph.op, self.epsilon if epsilon is None else epsilon
        if self.layout.fused:
            return op("SimplifiedLayerNormalization", name, [x, gain], epsilon=own, axis=-1, stash_type=1)
        square = op("Mul", f"{name}/Square", [x, x])  # with Pow, the optimiser would fuse these nodes into a norm
        mean = op("ReduceMean", f"{name}/Mean", [square], axes=[-1])
        small = self.graph.constant("epsilon" if epsilon is None else f"epsilon {own}", np.array([own], np.float32))
        y = op("Div", f"{name}/Div", [x, op("Sqrt", f"{name}/Sqrt", [op("Add", f"{name}/Epsilon", [mean, small])])])
        return op("Mul", f"{name}/Gain", [y, gain])

    def gain(self, module: str, size: int) -> str:
        return self.vector(f"{module}.weight", size, self.norm_dtype)

    def ones(self, size: int) -> str:
        """Return the gain of a norm that has none of its own."""
        return self.graph.constant(f"ones {size}", np.ones(size, self.norm_dtype))

    def norm_heads(self, module: str, x: str, heads: int, size: int, *, has_gain: bool = True) -> str:
        """Add an RMS norm over each head separately."""
        name, graph = slashed(module), self.graph
        x = self.widened(f"{name}/CastIn", graph.op("Reshape", f"{name}/Split", [x, graph.integers(0, 0, heads, size)]))
        x = self.narrowed(
            f"{name}/CastOut", self.norm(name, x, self.gain(module, size) if has_gain else self.ones(size))
        )
        return graph.op("Reshape", f"{name}/Join", [x, graph.integers(0, 0, heads * size)])

    def activate(self, name: str, x: str, activation: Activation) -> str:
        if activation == "gelu":
            return self.graph.op("FastGelu", f"{name}/FastGelu", [x], domain=MICROSOFT)
        return self.graph.op("Mul", f"{name}/Mul", [x, self.graph.op("Sigmoid", f"{name}/Sigmoid", [x])])

    def scaled(self, name: str, x: str, factor: float, dtype: Any) -> str:
        if factor == 1:
            return x
        number = self.graph.constant(f"{np.dtype(dtype)} {factor}", np.array([factor], dtype))
        return self.graph.op("Mul", name, [x, number])


def dotted(name: str) -> str:
    return name.strip("/").replace("/", ".")


def slashed(module: str) -> str:
    return "/" + module.replace(".", "/")
