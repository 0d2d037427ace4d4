"""Collect an ONNX graph's nodes, and stream its weights to the data file as they arrive."""

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from engine.models.names import MICROSOFT

DATA_NAME = "model.onnx.data"
_OPSET = 14  # DirectML refuses 21 before onnxruntime-genai 0.5.0, and the lab runs models on every release
_INLINE_BYTES = 1024
_ALIGNMENT = 4096  # lets the runtime map the weights instead of copying them


def quantize(rows: NDArray[np.float32], bits: int, block: int, dtype: Any) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Quantise rows in blocks of `block` weights, and return the codes and each block's scale for MatMulNBits.

    Each weight is rounded to the nearest code. The zero point is the middle code, which MatMulNBits assumes when it is
    given none. Two 4-bit codes share a byte, with the first in its low half. The scales have the type `dtype`.
    """
    middle = 1 << (bits - 1)
    blocks = rows.reshape(len(rows), -1, block)
    high, low = blocks.max(-1), blocks.min(-1)
    # The value of largest magnitude lands on code 0, because the codes reach one step further on that side of zero.
    scales = (np.where(high > -low, high, low) / -middle).astype(dtype)
    divisors = np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    codes = np.clip(np.rint(blocks / divisors) + middle, 0, 2 * middle - 1).astype(np.uint8)
    if bits == 4:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes, scales


class GraphWriter:
    """Builds an ONNX graph. Large tensors go straight to `data_file`, so the model is never whole in memory."""

    def __init__(self, data_file: BinaryIO) -> None:
        self._data_file = data_file
        self._nodes: list[NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}

    def constant(self, name: str, array: NDArray[Any]) -> str:
        """Add a constant tensor, and return its name. A name that was added before keeps its first value."""
        if name in self._initializers:
            return name
        if array.nbytes >= _INLINE_BYTES:
            return self.weight(name, [array])
        self._initializers[name] = numpy_helper.from_array(array, name)
        return name

    def weight(self, name: str, slices: Iterable[NDArray[Any]]) -> str:
        """Write a tensor to the data file, given as consecutive slices of its first axis, and return its name."""
        self._data_file.write(bytes(-self._data_file.tell() % _ALIGNMENT))
        offset, height = self._data_file.tell(), 0
        for part in slices:
            self._data_file.write(np.ascontiguousarray(part).data)
            height += len(part)
        tensor = TensorProto(
            name=name,
            dims=(height, *part.shape[1:]),
            data_type=helper.np_dtype_to_tensor_dtype(part.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in ("location", DATA_NAME), ("offset", offset), ("length", self._data_file.tell() - offset):
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name

    def op(self, kind: str, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node of the operator `kind`, and return the name of its first output."""
        outputs = outputs or [f"{name}/output_0"]
        self._nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs[0]

    def model(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> ModelProto:
        """Return the model that consists of all the nodes and tensors added so far."""
        graph = helper.make_graph(self._nodes, "decoder", inputs, outputs, list(self._initializers.values()))
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets, producer_name="dmlchat")
