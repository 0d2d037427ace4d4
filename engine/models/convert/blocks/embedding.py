"""The two ends of a decoder, which may share one table, and the further embeddings that Gemma 4 gives each layer."""

import numpy as np
from onnx import TensorProto

from engine.models.convert.blocks.inputs import Inputs
from engine.models.convert.blocks.parts import Parts
from engine.models.convert.description import Decoder
from engine.models.convert.graph import Slot
from engine.models.convert.quantising import Format
from engine.models.convert.tensor import Tensor
from engine.models.names import HOST_TABLE
from engine.shared_types import FedInput

_TABLE = "model.embed_tokens.weight"


class Embedding:
    """Builds the embedding and the output layer. A quantised model's table has 8 bits, unless `keeps_fp16`."""

    def __init__(self, parts: Parts, inputs: Inputs, decoder: Decoder, *, keeps_fp16: bool) -> None:
        self._parts, self._inputs, self._decoder = parts, inputs, decoder
        self._table = parts.take(_TABLE, decoder.vocabulary, decoder.width)
        self._format = None if keeps_fp16 else _table_format(parts, self._table)
        self._slots: list[Slot] = []

    def embed(self, *, takes_images: bool) -> str:
        """Return the tokens' embeddings in the residual's type. An image's tokens are negative, and bring their own."""
        parts, tokens, op = self._parts, self._inputs.tokens, self._parts.graph.scope("/model/embed_tokens")
        if self._format:
            self._slots = codes, scales = parts.quantised(_TABLE, [self._table], self._format)
            centred = op(
                "Sub", op("Cast", op("Gather", codes.name, tokens), to=parts.kind), np.array([128], parts.dtype)
            )
            x = op("Mul", centred, op("Reshape", op("Gather", scales.name, tokens), [0, 0, -1, 1]))
            x, dtype = op("Reshape", x, [0, 0, -1]), parts.dtype
        else:
            dtype = np.float16 if parts.bits else parts.dtype
            table = parts.graph.table(_TABLE, dtype, self._table.shape, self._table.floats)
            x = parts.graph.op("Gather", "/model/embed_tokens/Gather", [table, tokens])
        if dtype != parts.norm_dtype:
            x = parts.graph.op("Cast", "/model/embed_tokens/Cast", [x], to=TensorProto.FLOAT)
        x = parts.scaled("/model/embed_tokens/Scale", x, self._decoder.embedding_scale, parts.norm_dtype)
        if not takes_images:
            return x
        features = self._inputs.declare(FedInput.FEATURES, TensorProto.FLOAT, 1, "sequence_length", parts.width)
        return op("Where", op("Less", op("Reshape", tokens, [1, -1, 1]), np.zeros(1, np.int32)), features, x)

    def logits(self, x: str) -> None:
        """Add the output layer. At 4 bits it would cost much accuracy for little space, so it has 8."""
        parts, decoder = self._parts, self._decoder
        output = "logits" if decoder.logit_cap is None else None
        if decoder.is_tied and self._format:
            y = parts.quantised_product("/lm_head", x, self._slots, self._format, output)
        else:
            head = self._table if decoder.is_tied else parts.take("lm_head.weight", *self._table.shape)
            y = parts.product("/lm_head", x, [head], parts.format_of(head, parts.bits and 8), output)
        if decoder.logit_cap:
            op, cap = parts.graph.scope("/lm_head/cap"), np.array([decoder.logit_cap], parts.dtype)
            op("Mul", op("Tanh", op("Div", y, cap)), cap, output="logits")


def per_layer_inputs(parts: Parts, inputs: Inputs, decoder: Decoder, embeddings: str) -> str:
    """Return a vector for each token and layer. Their table is most of a small model, so it stays off the GPU."""
    op, count, size = parts.graph.scope("/model/per_layer"), len(decoder.layers), decoder.per_layer_width
    table = parts.take("model.embed_tokens_per_layer.weight", decoder.vocabulary, count * size)
    if form := _table_format(parts, table):
        parts.quantised(HOST_TABLE, [table], form)
    else:
        parts.graph.table(HOST_TABLE, parts.dtype, table.shape, table.floats)
    own = inputs.declare(FedInput.LOOKED_UP, TensorProto.FLOAT, 1, "sequence_length", count * size)
    # The embeddings shrink before the product, as its result could overflow fp16.
    x = parts.scaled("/model/per_layer/Shrink", embeddings, decoder.width**-0.5, np.float32)
    x = parts.from_float32("/model/per_layer/CastIn", x)
    x = parts.linear(
        "/model/per_layer/projection", x, {"model.per_layer_model_projection": count * size}, decoder.width
    )
    x = op("Reshape", parts.to_float32("/model/per_layer/CastOut", x), [0, 0, count, size])
    x = parts.norm("/model/per_layer/norm", x, parts.gain("model.per_layer_projection_norm", size))
    own = parts.scaled("/model/per_layer/Grow", op("Reshape", own, [0, 0, count, size]), size**0.5, np.float32)
    return parts.from_float32("/model/per_layer/Cast", op("Mul", op("Add", x, own), np.array([0.5**0.5], np.float32)))


def _table_format(parts: Parts, table: Tensor) -> Format | None:
    form = parts.format_of(table, parts.bits and 8)
    return form and Format(8, max(form.block, 32))
