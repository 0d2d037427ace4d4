"""Read and write the files that hold an adapter's weights: the store's own, and those that other tools export."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from engine.models.lora import container, peft
from engine.models.lora.matrices import AdapterError, Lora, named_tensors, pair_up, parse_name

SIZE_LIMIT_BYTES = 4 * 2**30


def read_stored(path: Path, name: str) -> Lora:
    """Read the weights that `write_stored` wrote. `name` is what an error calls the adapter."""
    with _stored_copy_of(name):
        return pair_up(load_file(path), name)


def read_outline(path: Path, name: str, with_ranks: bool) -> Lora:
    """Return zeros in the shapes of the weights that `write_stored` wrote, reading only the file's header."""
    with _stored_copy_of(name), safe_open(path, "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118  (not a dict)
    for key, shape in shapes.items():
        if not with_ranks and len(shape) == 2 and (parsed := parse_name(key)):
            shape[parsed[1] == "A"] = 1
    return pair_up({key: np.zeros(shape, np.float32) for key, shape in shapes.items()}, name)


def write_stored(lora: Lora, path: Path) -> None:
    """Write an adapter's matrices as one safetensors file, whichever format they came in."""
    # The library's own save_file hides why a write failed, such as a full disk, in an error of its own.
    path.write_bytes(save({key: np.ascontiguousarray(matrix) for key, matrix in named_tensors(lora).items()}))


@contextlib.contextmanager
def _stored_copy_of(name: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, TypeError, FileNotFoundError) as error:
        raise AdapterError(f"The weights of {name} are missing or damaged. Remove it and add it again.") from error


def exported_path(path: Path) -> Path:
    """Return the absolute path of the adapter that `path` means: a file of a PEFT folder means that folder."""
    path = path.expanduser().absolute()
    return path.parent if path.name in (peft.CONFIG_NAME, peft.WEIGHTS_NAME) else path


def read_exported(path: Path) -> tuple[Lora, str | None]:
    """Return the matrices in an .onnx_adapter file or a PEFT folder, and the base model if the export names one."""
    weights = path if path.is_file() else path / peft.WEIGHTS_NAME
    if weights.is_file() and weights.stat().st_size > SIZE_LIMIT_BYTES:
        raise AdapterError(f"{weights} is larger than the limit of 4 GB. Merge it into its base model instead.")
    return (pair_up(container.read_container(path), path), None) if path.is_file() else peft.read_peft(path)
