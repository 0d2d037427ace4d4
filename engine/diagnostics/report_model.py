"""Put a model into a report, whole or as its graph without weights, and take it out again on another computer."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from engine.base.errors import UserError
from engine.base.files import delete, publish, require_space
from engine.base.units import format_bytes
from engine.diagnostics import self_test
from engine.diagnostics.report import Report
from engine.diagnostics.report_reading import open_zip, read_member
from engine.graphs.graph import open_graph
from engine.models import weights
from engine.models.graph_facts import load_graph
from engine.models.library import Library
from engine.providers.device_list import DeviceList

ModelPart = Literal["whole", "graph"]
FOLDER, INPUTS_NAME, MADE_UP = "model/", "inputs.npz", ".made-up"
NO_WEIGHTS_NAME = f"{FOLDER}no-weights.txt"
_NO_WEIGHTS = b"The weights were left out. DML Chat fills in random ones when it replays this report.\n"
MODEL_LIMIT_BYTES = 48 * 2**20
MADE_UP_LIMIT_BYTES = 16 * 2**30

_NAME = re.compile(
    r"(?!(con|nul|prn|aux|com\d|lpt\d)\.)\w[\w .+-]{0,120}\.(onnx|(onnx_)?data\d*|bin|json|jinja|txt|model|npz)",
    re.IGNORECASE,
)
_SETTINGS = ".json", ".jinja", ".txt", ".model"
_STRUCTURE = TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.STRING  # shapes, indices and masks
_MOST_SETTINGS, _CHUNK_VALUES, _MOST_FILES = 8, 2**22, 200


def model_files(
    report: Report, library: Library, devices: DeviceList, part: ModelPart, *, with_inputs: bool
) -> dict[str, bytes]:
    """Return the members for a report's zip that hold its model, and if asked a bare graph's real inputs."""
    case = report.case
    with _folder_of(report, library, devices) as folder:
        own = [file for file in sorted(folder.iterdir()) if file.is_file() and _NAME.fullmatch(file.name)]
        graphs = [Path(case.model.name)] if case.graph else [file for file in own if file.suffix == ".onnx"]
        files = {file.name: file for file in own if file.suffix in _SETTINGS and not case.graph}
        files |= {INPUTS_NAME: Path(case.graph.inputs)} if case.graph and case.graph.inputs and with_inputs else {}
        made = {NO_WEIGHTS_NAME.removeprefix(FOLDER): _NO_WEIGHTS} if part == "graph" else {}
        for path in graphs:
            name = path.name if _NAME.fullmatch(path.name) else "model.onnx"
            if part == "graph":
                made[name] = _without_weights(path, name)
                continue
            open_graph(path)  # which refuses weights outside its folder
            files |= {name: path, **{each: folder / each for each in weights.files_of(load_graph(path))}}
        size = sum(file.stat().st_size for file in files.values()) + sum(map(len, made.values()))
        if size > MODEL_LIMIT_BYTES or not all(map(_NAME.fullmatch, files)):
            why = (
                f"has {format_bytes(size)}, and a report takes {format_bytes(MODEL_LIMIT_BYTES)}"
                if size > MODEL_LIMIT_BYTES
                else "keeps its weights in files whose names a report cannot hold"
            )
            step = "Include only its graph instead." if part == "whole" else "Say where it can be downloaded instead."
            raise UserError(f"The model {why}. {step}")
        return {
            FOLDER + name: data for name, data in (made | {n: file.read_bytes() for n, file in files.items()}).items()
        }


def holds_model(path: Path) -> bool:
    with path.open("rb") as stream, open_zip(stream, path) as archive:
        return any(map(_name_in_model, archive.namelist()))


def unpack_model(path: Path, parent: Path) -> tuple[Path, bool]:
    """Unpack a report's model below `parent`. Return its folder, and whether its weights are made up."""
    with path.open("rb") as stream, open_zip(stream, path) as archive:
        members = {name: info for info in archive.infolist() if (name := _name_in_model(info.filename))}
        if len(members) > _MOST_FILES or sum(info.file_size for info in members.values()) > MODEL_LIMIT_BYTES:
            raise UserError(
                f"The model in {path} passes the limit of {format_bytes(MODEL_LIMIT_BYTES)}. Choose one yourself."
            )
        files = {name: read_member(archive, info, info.file_size, path) for name, info in members.items()}
    digest = hashlib.sha256(b"".join(name.encode() + data for name, data in sorted(files.items()))).hexdigest()
    if not (folder := parent / f"received-{digest[:12]}").is_dir():
        scratch = parent / f".{folder.name}"
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            for name, data in files.items():
                (scratch / name).write_bytes(data)
            left_bytes = MADE_UP_LIMIT_BYTES
            for graph in sorted(scratch.glob("*.onnx")):
                left_bytes -= _make_up_weights(graph, left_bytes)
            publish(scratch, folder)
        finally:
            if scratch.exists():
                delete(scratch)
    return folder, any(folder.glob(f"*{MADE_UP}"))


def _name_in_model(member: str) -> str | None:
    folder, _, name = member.rpartition("/")
    return name if f"/{folder}/".endswith(f"/{FOLDER}") and _NAME.fullmatch(name) else None


@contextlib.contextmanager
def _folder_of(report: Report, library: Library, devices: DeviceList) -> Iterator[Path]:
    case = report.case
    if not case.model.name:
        raise UserError("The program was not seen to load a model, so there is none to include. Leave the model out.")
    if case.graph:
        yield Path(case.model.name).parent
        return
    layout = devices.layout_of(
        next((each.device for each in (report.rerun, report.original) if each and each.device), None)
    )
    with self_test.library_for(case.model.name, library) as holder:
        yield holder.prepare(holder.find(case.model.name), layout, lambda _: None)


def _without_weights(path: Path, name: str) -> bytes:
    graph = open_graph(path)
    for tensor in weights.stored(graph.model):
        place = weights.place_of(tensor)
        if tensor.data_type not in _STRUCTURE and (place or math.prod(tensor.dims) > _MOST_SETTINGS):
            tensor.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
            tensor.external_data.add(key="location", value=name + MADE_UP)
            tensor.data_location = TensorProto.EXTERNAL
        elif place:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(graph.folder))
    return graph.model.SerializeToString()


def _make_up_weights(path: Path, limit_bytes: int) -> int:
    """Write random values for the weights that `_without_weights` took out of a graph, and return their size."""
    model, location = load_graph(path), path.name + MADE_UP
    tensors = [each for each in weights.stored(model) if weights.place_of(each).get("location") == location]
    if not tensors:
        return 0
    if (size := sum(map(_bytes_of, tensors))) > limit_bytes:
        raise UserError(
            f"The made-up weights would pass the limit of {format_bytes(MADE_UP_LIMIT_BYTES)}. Choose a model yourself."
        )
    require_space(path.parent, size, "the model's made-up weights")
    random = np.random.default_rng(0)
    with path.with_name(location).open("wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % 64))
            del tensor.external_data[:]
            for key, value in {"location": location, "offset": file.tell(), "length": _bytes_of(tensor)}.items():
                tensor.external_data.add(key=key, value=str(value))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            for start in range(0, length := _bytes_of(tensor), _CHUNK_VALUES):
                count = min(_CHUNK_VALUES, length - start)
                if dtype.itemsize == 1 or dtype.kind in "iu":
                    file.write(random.bytes(count))
                else:  # a vector may be a variance or a scale, which must be positive
                    low = 0.01 if len(tensor.dims) < 2 else -0.05
                    file.write(random.uniform(low, 0.05, count // dtype.itemsize).astype(dtype).tobytes())
    path.write_bytes(model.SerializeToString())
    return size


def _bytes_of(tensor: TensorProto) -> int:
    if tensor.data_type not in helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise UserError("The model in this report is damaged. Ask for a fresh copy, or choose a model yourself.")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = 4 if re.search(r"(int|float)4", dtype.name) else 2 if dtype.name.endswith("int2") else 8 * dtype.itemsize
    return -(-math.prod(tensor.dims) * bits // 8)
