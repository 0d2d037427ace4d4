"""A decoder's inputs: those that GenAI feeds, or for a model that only our own loop runs, that loop's own."""

import functools

import numpy as np
from onnx import TensorProto, helper

from engine.models.convert.blocks.parts import Parts
from engine.shared_types import LoopInput


class Inputs:
    """Declares the inputs, and derives from them what several layers need."""

    def __init__(self, parts: Parts, *, for_genai: bool) -> None:
        self._graph, self._layout, self._for_genai = parts.graph, parts.layout, for_genai
        self._op = parts.graph.scope("/inputs")
        self.batch: int | str = "batch_size" if for_genai else 1
        self.tokens: str = "input_ids" if for_genai else LoopInput.TOKENS
        self.lengths = self._declare_for_genai() if for_genai else self._declare_for_our_loop()

    def declare(self, name: str, kind: int, *shape: int | str) -> str:
        self._graph.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    @functools.cached_property
    def position_ids(self) -> str:
        """The positions in int64, which RotaryEmbedding needs."""
        return "position_ids" if self._for_genai else self._op("Cast", LoopInput.POSITIONS, to=TensorProto.INT64)

    @functools.cached_property
    def offsets(self) -> str:
        """Each token's index in its chunk, as a column."""
        positions = self._op("Reshape", LoopInput.POSITIONS, [-1, 1])
        return self._op("Sub", positions, self._op("Gather", positions, np.array([0], np.int32)))

    @functools.cached_property
    def is_real(self) -> str:
        """A column of 1 for each token, and 0 for the padding. The last real token's logits are the wanted ones."""
        is_padding = self._op("Greater", self.offsets, LoopInput.ROWS)
        return self._op("Where", is_padding, np.array([0], np.float32), np.array([1], np.float32))

    def _declare_for_our_loop(self) -> list[str]:
        for name in LoopInput.TOKENS, LoopInput.POSITIONS:
            self.declare(name, TensorProto.INT32, 1, "sequence_length")
        self.declare(LoopInput.ROWS, TensorProto.INT32, "row_count")
        return [self.declare(name, TensorProto.INT32, 1) for name in (LoopInput.LAST, LoopInput.TOTAL)]

    def _declare_for_genai(self) -> list[str]:
        """Return GroupQueryAttention's two lengths: each row's last used position, and the mask's width."""
        graph, op = self._graph, self._graph.op
        integer = TensorProto.INT32 if self._layout.capturable else TensorProto.INT64
        self.declare("input_ids", integer, self.batch, "sequence_length")
        self.declare("attention_mask", integer, self.batch, "total_sequence_length")
        if not self._layout.fused:
            self.declare("position_ids", TensorProto.INT64, self.batch, "sequence_length")
        used = op("ReduceSum", "/mask/ReduceSum", ["attention_mask", one := graph.integers(1)], keepdims=0)
        if self._layout.capturable:
            last = op("Sub", "/mask/last", [used, graph.constant("int32[1]", np.array([1], np.int32))])
            return [last, op("ReduceMax", "/mask/width", [used], keepdims=0)]
        last = op("Cast", "/mask/last", [op("Sub", "/mask/Sub", [used, one])], to=TensorProto.INT32)
        index = graph.constant("int64 1", np.array(1, np.int64))
        width = op("Gather", "/mask/Gather", [op("Shape", "/mask/Shape", ["attention_mask"]), index], axis=0)
        return [last, op("Cast", "/mask/width", [width], to=TensorProto.INT32)]
