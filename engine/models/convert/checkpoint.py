"""Read a checkpoint's tensors a slice at a time, as fp32."""

from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, so that safetensors can read it)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.base.errors import UserError
from engine.models.confinement import indexed_shards, require_inside
from engine.models.names import TOKENIZER_FILES

Floats = NDArray[np.float32]
_SLICE_VALUES = 2**22
_DESCRIBING_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)  # a conversion copies from these


class Checkpoint:
    """Reads the tensors in a folder's safetensors files, by their names.

    A file is opened again for each slice, because one that stayed mapped would count, whole, towards our memory.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        shards = sorted(folder.glob("model*.safetensors"))
        require_inside(folder, [*(shard.name for shard in shards), *indexed_shards(folder), *_DESCRIBING_FILES])
        for path in shards:
            try:
                with safe_open(path, "numpy") as shard:
                    for name in shard.keys():  # noqa: SIM118  (not a dict)
                        self._tensors[name] = path, tuple(shard.get_slice(name).get_shape())
            except SafetensorError as error:
                raise UserError(
                    f"{path} is damaged, incomplete or a Git LFS pointer ({error}). Download it again."
                ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def require(self, name: str, *shape: int) -> None:
        """Raise a UserError unless the checkpoint has a tensor of this name and shape."""
        if name not in self._tensors:
            raise UserError(f"{self._folder} lacks the tensor {name}. Download all of its model*.safetensors files.")
        if (found := self._tensors[name][1]) != shape:
            raise UserError(
                f"The tensor {name} in {self._folder} has the shape {found}, but config.json implies {shape}. "
                "Download the model again, so that its files belong together."
            )

    def vector(self, name: str, size: int) -> Floats:
        self.require(name, size)
        return self._read(name, slice(None))

    def rows(self, name: str) -> Iterator[Floats]:
        """Yield a matrix as consecutive groups of rows, each small enough to hold in memory."""
        height, width = self._tensors[name][1]
        step = max(1, _SLICE_VALUES // width)
        for start in range(0, height, step):
            yield self._read(name, slice(start, min(start + step, height)))

    def columns(self, name: str, start: int, stop: int) -> Floats:
        """Return the columns of a matrix from `start` up to `stop`."""
        return self._read(name, (slice(None), slice(start, stop)))

    def _read(self, name: str, index: slice | tuple[slice, slice]) -> Floats:
        with safe_open(self._tensors[name][0], "numpy") as shard:
            return np.asarray(shard.get_slice(name)[index], np.float32)
