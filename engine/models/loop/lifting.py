"""Make a graph's weights its inputs, so that several graphs on a GPU can use one copy of them."""

import math

import onnx
from onnx import TensorProto

from engine.models import weights
from engine.models.loop.editing import declare, set_all, stored_tensor
from engine.models.loop.refusal import UnsupportedGraphError
from engine.shared_types import StoredTensor

LIFTED_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.UINT8, TensorProto.INT8, TensorProto.INT32)
_SHARED_FROM_VALUES = 256  # smaller tensors can be shapes or axes, which must stay constants


def lift_weights(model: onnx.ModelProto) -> list[StoredTensor]:
    """Make each large external tensor an input of the graph, and return where the worker finds its values."""
    graph, lifted = model.graph, []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) < _SHARED_FROM_VALUES or not weights.place_of(tensor):
            continue
        if tensor.data_type not in LIFTED_TYPES:
            kind = TensorProto.DataType.Name(tensor.data_type).lower()
            raise UnsupportedGraphError(f"DirectML cannot share its weights of the type {kind} between graphs")
        lifted.append(stored_tensor(tensor))
        graph.input.append(declare(tensor.name, tensor.data_type, *tensor.dims))
    names = {tensor.name for tensor in lifted}
    set_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in names])
    return lifted
