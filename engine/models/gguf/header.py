"""Read the header of a GGUF file: its metadata, and where each tensor lies.

The file may be a stranger's. Every length is checked against the file's size before anything is read for it, and lists
stay packed as they are in the file, so a header takes about as much memory as it has bytes.
"""

import array
import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from engine.base.errors import UserError
from engine.models.confinement import shown
from engine.models.names import LFS_POINTER

MAGIC = b"GGUF"
HEADER_LIMIT_BYTES = 64 * 2**20  # the largest vocabularies take 16 MB
_MOST_KEYS, _MOST_TENSORS, _MOST_AXES = 4096, 16384, 4
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9

# The types of tensor that we read: each one's number in the file, and the weights and the bytes in one of its blocks.
TYPES = {
    "F32": (0, 1, 4), "F16": (1, 1, 2), "BF16": (30, 1, 2),
    "Q4_0": (2, 32, 18), "Q4_1": (3, 32, 20), "Q5_0": (6, 32, 22), "Q5_1": (7, 32, 24), "Q8_0": (8, 32, 34),
    "Q2_K": (10, 256, 84), "Q3_K": (11, 256, 110), "Q4_K": (12, 256, 144), "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210), "IQ4_NL": (20, 32, 18), "IQ4_XS": (23, 256, 136), "MXFP4": (39, 32, 17),
}  # fmt: skip
FLOAT_TYPES = ("F32", "F16", "BF16")
_TYPE_NAMES = {number: name for name, (number, _, _) in TYPES.items()} | {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4",
    41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip


class GgufError(UserError):
    """A file is no GGUF file that we can read. The message says why."""


class Placed(NamedTuple):
    """A tensor's type and shape, and the position of its first byte. The shape is in numpy's order."""

    kind: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Strings:
    """A list of strings that is decoded only when it is iterated."""

    count: int
    packed: bytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start, end = end + 8, end + 8 + int.from_bytes(self.packed[end : end + 8], "little")
            yield self.packed[start:end].decode(errors="replace")


@dataclass(frozen=True)
class Header:
    """The header of the file whose path or address is `name`. A list of numbers in `metadata` is an array.array."""

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, Placed] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return shown(str(self.metadata.get("general.architecture", "")))

    @property
    def is_projector(self) -> bool:
        """Whether the file is a model's vision tower, and no model by itself."""
        return self.architecture == "clip"


def row_bytes(kind: str, columns: int) -> int:
    _, block_weights, block_bytes = TYPES[kind]
    return columns // block_weights * block_bytes


def damaged(name: object, why: str) -> GgufError:
    return GgufError(f"{name} is a damaged GGUF file: {why}. Download it again.")


def read_file_header(path: Path) -> Header:
    """Read the header of a file on the disk: see `read_header`."""
    with path.open("rb") as stream:
        return read_header(stream, path.stat().st_size, str(path))


def read_header(stream: BinaryIO, size: int, name: str, *, briefly: bool = False, like: Header | None = None) -> Header:
    """Read the header of a file of `size` bytes, or raise a GgufError.

    `briefly` stops at the tokenizer, which follows the model's dimensions, and lists no tensors. `like` is the header
    of another quantisation of the same model, whose vocabulary is then taken in place of reading this file's.
    """
    _require_gguf(stream.read(32), name)
    stream.seek(8)
    reader, metadata = _Reader(stream, size, name), dict[str, Any]()
    tensor_count, key_count = reader.numbers("QQ")
    if tensor_count > _MOST_TENSORS or key_count > _MOST_KEYS:
        raise damaged(name, f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    for _ in range(key_count):
        key = reader.text()
        if briefly and key.startswith("tokenizer.") and "general.architecture" in metadata:
            break
        metadata[key] = reader.value(like and like.metadata.get(key))
    return Header(name, metadata, {} if briefly else _tensors(reader, tensor_count, metadata))


def _require_gguf(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        raise GgufError(f"{name} is a Git LFS pointer, and not the file itself. Run 'git lfs pull' in its folder.")
    if start.lstrip().startswith(b"<"):
        raise GgufError(f"{name} is a web page, and not a GGUF file. Download the file itself, not the page about it.")
    if len(start) < 8 and MAGIC.startswith(start[:4]):
        raise GgufError(f"{name} is incomplete: it has only {len(start)} bytes. Download it again.")
    if not start.startswith(MAGIC):
        raise GgufError(f"{name} is not a GGUF file. Download the model again, as GGUF.")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        kind = "is for big-endian computers" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
        raise GgufError(f"{name} {kind}, which DML Chat cannot read. Get another file of this model.")


class _Reader:
    def __init__(self, stream: BinaryIO, size: int, name: str) -> None:
        self.stream, self.size, self.name, self.position = stream, size, name, stream.tell()

    def advance(self, count: int) -> None:
        self.position += count
        if self.position > self.size:
            raise GgufError(f"{self.name} is cut short or damaged: it ends inside its header. Download it again.")
        if self.position > HEADER_LIMIT_BYTES:
            raise damaged(self.name, f"its header is longer than the limit of {HEADER_LIMIT_BYTES // 2**20} MB")

    def take(self, count: int) -> bytes:
        self.advance(count)
        return self.stream.read(count).ljust(count, b"\0")  # in case the file shrinks meanwhile

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self, known: object) -> object:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.numbers(self._scalar(kind))[0]
        kind, count = self.numbers("IQ")
        if isinstance(known, Strings | array.array) and len(known) == count > _MOST_KEYS:
            self.advance(len(known.packed) if isinstance(known, Strings) else count * known.itemsize)
            self.stream.seek(self.position)
            return known
        if kind == _STRING:
            return self._strings(count)
        values = array.array(self._scalar(kind).replace("?", "B"))
        values.frombytes(self.take(count * values.itemsize))
        return values

    def _strings(self, count: int) -> Strings:
        start, stream = self.position, self.stream
        self.advance(8 * count)
        for _ in range(count):
            self.advance(length := int.from_bytes(stream.read(8), "little"))
            stream.seek(length, 1)
        length, self.position = self.position - start, stream.seek(start)
        return Strings(count, self.take(length))

    def _scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self.name, f"its header has a value of the unknown type {kind}")
        return _SCALARS[kind]


def _tensors(reader: _Reader, count: int, metadata: dict[str, Any]) -> dict[str, Placed]:
    file, listed = reader.name, dict[str, Placed]()
    for _ in range(count):
        name, (axes,) = reader.text(), reader.numbers("I")
        if not 0 < axes <= _MOST_AXES or name in listed:
            raise damaged(file, f"the tensor {shown(name)} is listed twice, or with {axes} axes")
        shape, (number, offset) = reader.numbers(f"{axes}Q")[::-1], reader.numbers("IQ")
        if (kind := _TYPE_NAMES.get(number, f"number {number}")) not in TYPES:
            raise GgufError(
                f"{file} has weights of the type {kind}, which DML Chat cannot run. "
                "Get another quantisation of this model, such as Q4_K_M or Q8_0."
            )
        if 0 in shape or shape[-1] % TYPES[kind][1]:
            raise damaged(file, f"the tensor {shown(name)} has the impossible shape {shape}")
        listed[name] = Placed(kind, shape, offset)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise damaged(file, "its alignment is not a positive number")
    start = reader.position + -reader.position % alignment
    placed = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in listed.items()}
    spans = sorted((at, at + math.prod(shape[:-1]) * row_bytes(kind, shape[-1])) for kind, shape, at in placed.values())
    if any(end > following for (_, end), (following, _) in itertools.pairwise(spans)):
        raise damaged(file, "two of its tensors overlap")
    if spans and spans[-1][1] > reader.size:
        sizes = f"it has {reader.size:,} bytes, and needs {spans[-1][1]:,}"
        raise GgufError(f"{file} is cut short: {sizes}. Let its download finish, or download it again.")
    return placed
