"""The graph of an embedding model of BERT's kind: a batch of texts goes in, and a state for each token comes out.

It is in fp32 and in standard operators on every provider. These models are small, and their vectors are stored and
compared later, so they must not depend on the device that made them.
"""

import numpy as np
from onnx import TensorProto, helper

from engine.models.convert.blocks.parts import Parts, slashed
from engine.models.convert.graph import GraphWriter
from engine.models.convert.sources.encoder import Encoder
from engine.providers.layout import Layout

_LAYOUT = Layout(half=False, fused=False)


def build_encoder(encoder: Encoder) -> GraphWriter:
    graph, config = GraphWriter("model.onnx"), encoder.config
    parts = Parts(
        graph, encoder.tensors, _LAYOUT, "fp32", width=config.hidden_size, epsilon=config.layer_norm_eps, wide=False
    )
    graph.inputs += [
        helper.make_tensor_value_info("tokens", TensorProto.INT32, ["texts", "tokens"]),
        helper.make_tensor_value_info("positions", TensorProto.INT32, ["tokens"]),
        helper.make_tensor_value_info("is_real", TensorProto.FLOAT, ["texts", "tokens"]),  # 0 for padding
    ]
    graph.outputs.append(helper.make_tensor_value_info("states", TensorProto.FLOAT, ["texts", "tokens", parts.width]))
    _EncoderBuilder(parts, encoder).build()
    return graph


class _EncoderBuilder:
    def __init__(self, parts: Parts, encoder: Encoder) -> None:
        self._parts, self._config, self._op = parts, encoder.config, parts.graph.scope("/encoder")

    def build(self) -> None:
        op, width, inner = self._op, self._parts.width, self._config.intermediate_size
        hiding = op("Unsqueeze", op("Mul", op("Sub", "is_real", _number(1)), _number(1e9)), [1, 2])
        x = self._norm("embeddings", self._embed())
        for stem in (f"encoder.layer.{index}" for index in range(self._config.num_hidden_layers)):
            y = self._linear(f"{stem}.attention.output.dense", self._attend(f"{stem}.attention.self", x, hiding))
            x = self._norm(f"{stem}.attention.output", op("Add", x, y))
            y = self._gelu(self._linear(f"{stem}.intermediate.dense", x, width, inner))
            x = self._norm(f"{stem}.output", op("Add", x, self._linear(f"{stem}.output.dense", y, inner, width)))
        op("Identity", x, output="states")

    def _embed(self) -> str:
        parts, config, op = self._parts, self._config, self._op

        def looked_up(kind: str, height: int, first: int, rows: object) -> str:
            stored = parts.take(name := f"embeddings.{kind}_embeddings.weight", height, parts.width)
            used = stored.part(first, height - first)
            return op("Gather", parts.graph.table(name, np.float32, used.shape, used.floats), rows)

        words = looked_up("word", config.vocab_size, 0, "tokens")
        positions = looked_up("position", config.max_position_embeddings, config.first_position, "positions")
        return op("Add", op("Add", words, looked_up("token_type", config.type_vocab_size, 0, [0])), positions)

    def _attend(self, stem: str, x: str, hiding: str) -> str:
        op, heads = self._op, self._config.num_attention_heads
        size = self._parts.width // heads
        q, k, v = (
            op("Transpose", op("Reshape", self._linear(f"{stem}.{part}", x), [0, 0, heads, size]), perm=order)
            for part, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
        )
        scores = op("Add", op("Mul", op("MatMul", q, k), _number(size**-0.5)), hiding)
        mixed = op("Transpose", op("MatMul", op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
        return op("Reshape", mixed, [0, 0, heads * size])

    def _gelu(self, x: str) -> str:
        op = self._op
        return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, _number(2**0.5))), _number(1))), _number(0.5))

    def _linear(self, module: str, x: str, inputs: int = 0, outputs: int = 0) -> str:
        width = self._parts.width
        return self._parts.linear(slashed(module), x, {module: outputs or width}, inputs or width)

    def _norm(self, stem: str, x: str) -> str:
        parts = self._parts
        gain, bias = (parts.vector(f"{stem}.LayerNorm.{part}", parts.width, np.float32) for part in ("weight", "bias"))
        return self._op("LayerNormalization", x, gain, bias, epsilon=parts.epsilon, axis=-1)


def _number(value: float) -> object:
    return np.array(value, np.float32)
