"""Read and write the files that hold an adapter's weights: the store's own, and those that other tools export."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from engine.models.lora import container, peft
from engine.models.lora.matrices import AdapterError, Lora, named_tensors, pair_up

SIZE_LIMIT_BYTES = 4 * 2**30


def read_stored(path: Path, name: str) -> Lora:
    """Read the weights that `write_stored` wrote. `name` is what an error calls the adapter."""
    try:
        return pair_up(load_file(path), name)
    except SafetensorError as error:
        raise AdapterError(f"The stored copy of {name} is damaged. Remove it and add it again.") from error


def write_stored(lora: Lora, path: Path) -> None:
    """Write an adapter's matrices as one safetensors file, whichever format they came in."""
    save_file({key: np.ascontiguousarray(matrix) for key, matrix in named_tensors(lora).items()}, path)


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
