"""Read the values that a user saved for a graph's inputs with numpy. They are only ever numbers, never pickles."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from engine.base.errors import UserError
from engine.base.units import format_bytes
from engine.graphs.feeds import INPUT_LIMIT_BYTES, dtype_of
from engine.graphs.graph import Graph, Tensors

_HOW = 'Save the inputs with numpy.savez("inputs.npz", NAME=array, ...).'


def read_inputs(path: Path, graph: Graph) -> Tensors:
    """Return the arrays of an .npz or .npy file by the names of the graph's inputs, in the types that those have.

    Arrays that were saved without names go to the inputs in order.
    """
    declared = {value.name: value for value in graph.inputs}
    by_place = {f"arr_{index}": name for index, name in enumerate(declared)}
    feeds = {}
    for key, array in _arrays(path).items():
        if (name := key if key in declared else by_place.get(key)) is None:
            raise UserError(
                f"{path} holds {key[:100]}, which is no input of the model. Its inputs: {', '.join(declared)}."
            )
        dtype = dtype_of(declared[name])
        if array.dtype.kind not in "biuf":
            raise UserError(f"{key} in {path} holds {array.dtype}, and not plain numbers. {_HOW}")
        with np.errstate(all="ignore"):
            feeds[name] = array.astype(dtype)
        is_kept = np.isfinite(feeds[name]) == np.isfinite(array) if dtype.kind == "f" else feeds[name] == array
        if not np.all(is_kept):
            raise UserError(f"{key} in {path} has values that do not fit the input's type, {dtype}. Save it as that.")
    if not feeds:
        raise UserError(f"{path} holds no arrays. {_HOW}")
    return feeds


def _arrays(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"There is no file {path}. {_HOW}")
    try:
        if not zipfile.is_zipfile(path):
            _require_within_limit(path, path.stat().st_size)
            return {"arr_0": np.load(path, allow_pickle=False)}
        with np.load(path, allow_pickle=False) as stored:
            _require_within_limit(path, sum(member.file_size for member in stored.zip.infolist()))
            return {name: np.asarray(stored[name]) for name in stored.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or holds something other than arrays of numbers. {_HOW}") from error


def _require_within_limit(path: Path, size: int) -> None:
    if size > INPUT_LIMIT_BYTES:
        raise UserError(f"The inputs in {path} pass the limit of {format_bytes(INPUT_LIMIT_BYTES)}. Use smaller ones.")
