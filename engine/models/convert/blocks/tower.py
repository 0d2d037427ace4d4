"""A vision tower's graph: the patches of one image go in, and an embedding for each square of patches comes out.

engine.prompt.images lists the patches square by square, so that merging a square is only a change of shape. The
residual and the norms are in fp32.
"""

import numpy as np
from onnx import TensorProto, helper

from engine.models.convert.blocks.parts import Parts, slashed
from engine.models.convert.graph import GraphWriter
from engine.models.convert.sources.vision import Vision
from engine.models.convert.tensor import MismatchError
from engine.models.names import MICROSOFT, TOWER_NAME, Precision
from engine.providers.layout import Layout


def build_tower(vision: Vision, layout: Layout, precision: Precision | None, output_width: int) -> GraphWriter:
    """Return a tower's graph. It is small and suffers at 4 bits, so it has 8, unless the precision is fp32."""
    tower, graph = vision.tower, GraphWriter(TOWER_NAME)
    own: Precision = "fp32" if precision == "fp32" else "int8"
    parts = Parts(graph, vision.tensors, layout, own, width=tower.width, epsilon=tower.epsilon, wide=True)
    _TowerBuilder(parts, vision).build(output_width)
    if unused := next((name for name in parts.tensors if name.startswith(("tower.", "v."))), None):
        raise MismatchError(f"its vision tower has the tensor {unused}, which is not known")
    return graph


class _TowerBuilder:
    def __init__(self, parts: Parts, vision: Vision) -> None:
        self._parts, self._tower, self._op = parts, vision.tower, parts.graph.scope("/tower")
        self._rotation = self._angles() if vision.tower.rotates else None

    def build(self, output_width: int) -> None:
        parts, tower, op = self._parts, self._tower, self._op
        x = self._embed()
        for stem in (f"tower.layers.{index}" for index in range(tower.layers)):
            x = self._add(
                x, self._attend(stem, self._narrow(self._norm(f"{stem}.norm1", x))), f"{stem}.mixer_result_norm"
            )
            x = self._add(x, self._mlp(stem, self._narrow(self._norm(f"{stem}.norm2", x))), f"{stem}.mlp_result_norm")
        x, square = x if tower.is_gemma4 else self._norm("tower.norm", x), tower.merged**2
        if tower.averages:
            x, width = self._average(x), tower.width
        else:
            x, width = op("Reshape", x, [1, -1, square * tower.width]), square * tower.width
        x = self._narrow(x)
        if "tower.projection_mlp.weight" in parts.tensors:
            x = op("Gelu", self._linear("tower.projection_mlp", x, width, width), domain=MICROSOFT)
        op("Cast", self._linear("tower.projection", x, width, output_width), to=TensorProto.FLOAT, output="features")
        parts.graph.outputs.append(
            helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, "tokens", output_width])
        )

    def _input(self, name: str, kind: int, *shape: int | str) -> str:
        self._parts.graph.inputs.append(helper.make_tensor_value_info(name, kind, [1, "patches", *shape]))
        return name

    def _embed(self) -> str:
        """Embed the patches, with their pixels scaled to -1..1. A position is a weighted sum of a table's rows."""
        parts, tower, op, size = self._parts, self._tower, self._op, 3 * self._tower.patch**2
        pixels = op("Div", self._input("pixels", TensorProto.FLOAT, size), np.array([127.5], np.float32))
        x = self._narrow(op("Sub", pixels, np.ones(1, np.float32)))
        x = parts.linear("/tower/patches", x, {"tower.patches": tower.width}, size, exact=True)
        stored = parts.take(name := "tower.positions.weight", tower.positions, tower.width)
        table = parts.graph.table(name, np.float32, stored.shape, stored.floats)
        rows = op("Gather", table, self._input("position_rows", TensorProto.INT32, "terms"))
        positions = op("Mul", rows, self._input("position_shares", TensorProto.FLOAT, "terms", 1))
        return op("Add", self._widen(x), op("ReduceSum", positions, [2], keepdims=0))

    def _angles(self) -> tuple[str, str, np.ndarray]:
        """Return each patch's cosines and signed sines for a head, and the partner of each of a head's dimensions."""
        size, op = self._tower.head_size, self._op
        quarters, pairs = np.divmod(np.arange(size, dtype=np.int32), max(1, size // 4))
        if self._tower.is_gemma4:  # the column turns the first half of a head, and the row the second
            axes, is_second, distance, theta = 1 - quarters // 2, quarters % 2, size // 4, 100.0
        else:
            axes, is_second, distance, theta = quarters % 2, quarters // 2, size // 2, 10000.0
        places = op("Gather", self._input("places", TensorProto.FLOAT, 2), axes, axis=2)
        angles = op("Reshape", op("Mul", places, (theta ** (-4 * pairs / size)).astype(np.float32)), [1, -1, 1, size])
        sines = op("Mul", op("Sin", angles), (2 * is_second - 1).astype(np.float32))
        return op("Cos", angles), sines, np.arange(size, dtype=np.int32) + distance * (1 - 2 * is_second)

    def _attend(self, stem: str, x: str) -> str:
        parts, tower, op = self._parts, self._tower, self._op
        width, qkv = tower.heads * tower.head_size, []
        for part in "qkv":
            y = self._linear(f"{stem}.{part}", x, tower.width, width)
            if tower.is_gemma4:
                y = parts.norm_heads(f"{stem}.{part}_norm", y, tower.heads, tower.head_size, has_gain=part != "v")
            if self._rotation and part != "v":
                cosines, sines, partners = self._rotation
                y = op("Reshape", self._widen(y), [1, -1, tower.heads, tower.head_size])
                y = op("Add", op("Mul", y, cosines), op("Mul", op("Gather", y, partners, axis=3), sines))
                y = self._narrow(op("Reshape", y, [1, -1, width]))
            qkv.append(y)
        scale = 1.0 if tower.is_gemma4 else tower.head_size**-0.5
        y = op("MultiHeadAttention", *qkv, domain=MICROSOFT, num_heads=tower.heads, scale=scale)
        return self._linear(f"{stem}.out", y, width, tower.width)

    def _mlp(self, stem: str, x: str) -> str:
        outer, inner = self._tower.width, self._tower.mlp_width
        y = self._linear(f"{stem}.up", x, outer, inner)
        if self._tower.is_gemma4:
            y = self._op(
                "Mul", self._parts.activate(slashed(stem), self._linear(f"{stem}.gate", x, outer, inner), "gelu"), y
            )
        else:
            y = self._parts.activate(slashed(stem), y, "gelu")
        return self._linear(f"{stem}.down", y, inner, outer)

    def _average(self, x: str) -> str:
        parts, op, width = self._parts, self._op, self._tower.width
        x = op("ReduceMean", op("Reshape", x, [1, -1, self._tower.merged**2, width]), axes=[2], keepdims=0)
        if not self._tower.is_gemma4:
            return parts.norm("/tower/projection_norm", x, parts.gain("tower.projection_norm", width))
        x = parts.scaled("/tower/Grow", x, width**0.5, np.float32)
        if "tower.std_bias" in parts.tensors:
            x = op(
                "Mul",
                op("Sub", x, parts.vector("tower.std_bias", width, np.float32)),
                parts.vector("tower.std_scale", width, np.float32),
            )
        return parts.norm("/tower/projection_norm", x, parts.ones(width))

    def _add(self, residual: str, branch: str, norm: str) -> str:
        branch = self._widen(branch)
        return self._op("Add", residual, self._norm(norm, branch) if self._tower.is_gemma4 else branch)

    def _norm(self, module: str, x: str) -> str:
        parts, width = self._parts, self._tower.width
        if self._tower.is_gemma4:
            return parts.norm(slashed(module), x, parts.gain(module, width))
        gain, bias = parts.gain(module, width), parts.vector(f"{module}.bias", width, np.float32)
        return self._op("LayerNormalization", x, gain, bias, epsilon=parts.epsilon, axis=-1)

    def _linear(self, module: str, x: str, inputs: int, outputs: int) -> str:
        """Gemma 4's smaller towers clamp what goes into each layer, and what comes out of it."""

        def clamped(side: str, y: str) -> str:
            for kind, limit in ("Max", f"{module}.{side}_min"), ("Min", f"{module}.{side}_max"):
                if limit in self._parts.tensors:
                    y = self._op(kind, y, self._parts.vector(limit, 1, self._parts.dtype))
            return y

        return clamped("output", self._parts.linear(slashed(module), clamped("input", x), {module: outputs}, inputs))

    def _widen(self, x: str) -> str:
        return self._op("Cast", x, to=TensorProto.FLOAT) if self._parts.layout.half else x

    def _narrow(self, x: str) -> str:
        return self._op("Cast", x, to=self._parts.kind) if self._parts.layout.half else x
