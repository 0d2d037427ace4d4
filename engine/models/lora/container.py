"""Read and write ONNX Runtime's .onnx_adapter files, without the runtime.

A file is a FlatBuffer with two kinds of table, whose fields are:

Adapter:   format version, adapter version, model version, parameters
Parameter: name, dimensions, ONNX data type, raw data
"""

import struct
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers.number_types import Int32Flags, Int64Flags, Uint8Flags
from flatbuffers.table import Table
from numpy.typing import NDArray
from onnx import helper

from engine.models.lora.matrices import AdapterError

_IDENTIFIER = b"TORT"
_FIELDS = (4, 6, 8, 10)  # the offsets of a table's first four fields in its vtable


def write_container(tensors: dict[str, NDArray[Any]]) -> bytes:
    """Return the content of an .onnx_adapter file that gives these values to the graph inputs of these names."""
    builder, parameters = flatbuffers.Builder(sum(tensor.nbytes + 256 for tensor in tensors.values())), []
    for name, tensor in sorted(tensors.items()):
        builder.Prep(8, tensor.nbytes)  # align the data, because the runtime uses it without a copy
        data = builder.CreateByteVector(tensor.tobytes())
        label, shape = builder.CreateString(name), builder.CreateNumpyVector(np.array(tensor.shape, np.int64))
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(0, label, 0)
        builder.PrependUOffsetTRelativeSlot(1, shape, 0)
        builder.PrependInt32Slot(2, helper.np_dtype_to_tensor_dtype(tensor.dtype), 0)
        builder.PrependUOffsetTRelativeSlot(3, data, 0)
        parameters.append(builder.EndObject())
    builder.StartVector(4, len(parameters), 4)
    for parameter in reversed(parameters):
        builder.PrependUOffsetTRelative(parameter)
    vector = builder.EndVector()
    builder.StartObject(4)
    for version in range(3):
        builder.PrependInt32Slot(version, 1, 0)
    builder.PrependUOffsetTRelativeSlot(3, vector, 0)
    builder.Finish(builder.EndObject(), _IDENTIFIER)
    return bytes(builder.Output())


def read_container(path: Path) -> dict[str, NDArray[Any]]:
    """Return the tensors in an .onnx_adapter file by their names, or raise an AdapterError if it is damaged."""
    data = path.read_bytes()
    try:
        if data[4:8] != _IDENTIFIER:
            raise ValueError("it does not start like one")
        root = Table(data, struct.unpack_from("<I", data)[0])
        field = root.Offset(_FIELDS[3])
        count = root.VectorLen(field) if field else 0
        return dict(_parameter(Table(data, root.Indirect(root.Vector(field) + 4 * index))) for index in range(count))
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise AdapterError(
            f"{path} is not a whole .onnx_adapter file ({error}). Export or download it again."
        ) from error


def _parameter(table: Any) -> tuple[str, NDArray[Any]]:
    name, shape, kind, data = map(table.Offset, _FIELDS)
    dtype = helper.tensor_dtype_to_np_dtype(table.Get(Int32Flags, table.Pos + kind))
    values = table.GetVectorAsNumpy(Uint8Flags, data).view(dtype)
    return table.String(table.Pos + name).decode(), values.reshape(table.GetVectorAsNumpy(Int64Flags, shape))
