"""The GGUF models in a repository on the hub, and what their headers say, without downloading their weights."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from engine.base.errors import UserError
from engine.models.convert.sources.gguf import family_of, gguf_source
from engine.models.convert.sources.source import Source
from engine.models.gguf import files
from engine.models.gguf.header import GgufError, Header, read_header
from engine.models.hub import RemoteFile, Repository

_BLOCK_BYTES, _MOST_BLOCKS_AT_ONCE = 2**17, 32
_USUAL_QUANTISATIONS = ("Q4_K_M", "Q4_0", "Q4_K_S", "Q5_K_M", "Q8_0")  # for an address that names none
_PROJECTOR_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the best first


@dataclass(frozen=True)
class RemoteModel:
    """One quantisation in a repository. `path` is that of its first part, and `parts` has those that exist."""

    path: PurePosixPath
    parts: list[RemoteFile]

    @property
    def quantisation(self) -> str | None:
        return files.quantisation_in(self.path.name)


@dataclass(frozen=True)
class Opened:
    """A model whose headers have been read. `files` are its parts, and its projector if it has one that fits."""

    source: Source
    headers: list[Header]
    files: list[RemoteFile]


def models_in(repository: Repository) -> list[RemoteModel]:
    """Return the GGUF models at or below the repository's address, the smallest first."""
    wanted, parts = PurePosixPath(repository.address.subfolder), dict[PurePosixPath, list[RemoteFile]]()
    wanted = wanted.with_name(files.part_names(wanted.name)[0]) if wanted.name else wanted
    for file in sorted(repository.files, key=lambda file: file.path):
        first = file.path.with_name(files.part_names(file.path.name)[0])
        # An importance matrix is a GGUF file too. A model that was made with one also names its quantisation.
        is_matrix = first.stem.lower().endswith("imatrix") and not files.quantisation_in(first.name)
        if files.is_model_name(first.name) and first.is_relative_to(wanted) and not is_matrix:
            parts.setdefault(first, []).append(file)
    return sorted(map(RemoteModel, parts, parts.values()), key=lambda model: sum(part.size for part in model.parts))


def choose_model(repository: Repository) -> RemoteModel:
    """Return the model that the repository's address means, or raise a UserError that lists those there are."""
    address, models = repository.address, models_in(repository)
    for wanted in [address.quantisation.upper()] if address.quantisation else _USUAL_QUANTISATIONS:
        named = [model for model in models if wanted in (model.quantisation, model.path.name.upper())]
        if named := named or [model for model in models if model.quantisation == f"UD-{wanted}"]:
            return named[-1]  # a smaller file of the same quantisation is a helper, such as a draft model
    if len(models) == 1 and not address.quantisation:
        return models[0]
    if not models:
        raise UserError(
            f"{address} is no GGUF model, and holds none. Check the address: 'dmlchat models search' lists files."
        )
    listed = ", ".join(dict.fromkeys(model.quantisation or model.path.name for model in models))
    wanted = f"no quantisation {address.quantisation}" if address.quantisation else "several GGUF files"
    raise UserError(f"{address} has {wanted}. Pull {address.repository}:QUANTISATION with one of: {listed}")


class HeaderReader:
    """Reads the headers of one repository's files. They share a vocabulary, which is fetched only once."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._first = repository, list[Header]()
        self._projectors: dict[RemoteFile, Header] = {}

    def open(self, model: RemoteModel) -> Opened:
        """Read a model's headers, or raise a UserError that says why it cannot be converted."""
        present = {part.path.name for part in model.parts}
        if missing := next((name for name in files.part_names(model.path.name) if name not in present), None):
            raise UserError(
                f"{self._repository.address.repository} lacks {missing}, a part of this model. Choose another."
            )
        headers = [self._header(part, is_model=not index) for index, part in enumerate(model.parts)]
        self._first += headers[:1]
        projector = self._projector_for(model)
        source = gguf_source(headers, [self._projectors[projector]] if projector else [])
        return Opened(source, headers, [*model.parts, *([projector] if projector and source.vision else [])])

    def _projector_for(self, model: RemoteModel) -> RemoteFile | None:
        def rank(file: RemoteFile) -> tuple[bool, int]:
            kind = files.quantisation_in(file.path.name)
            order = _PROJECTOR_TYPES.index(kind) if kind in _PROJECTOR_TYPES else len(_PROJECTOR_TYPES)
            return file.path.parent != model.path.parent, order

        projectors = (file for file in self._repository.files if files.is_projector_name(file.path.name))
        if best := min(projectors, key=rank, default=None):
            with contextlib.suppress(GgufError):
                self._projectors[best] = self._projectors.get(best) or self._header(best, is_model=False)
        return best if best in self._projectors else None

    def _header(self, file: RemoteFile, *, is_model: bool) -> Header:
        name, stream = f"{self._repository.address.repository}/{file.path}", _RemoteStream(self._repository, file)

        def read(**options: Any) -> Header:
            stream.seek(0)
            buffered = io.BufferedReader(stream)
            try:
                return read_header(buffered, file.size, name, **options)
            finally:
                buffered.detach()

        if is_model:
            family_of(read(briefly=True))  # which needs only the first block
            with contextlib.suppress(GgufError):  # its vocabulary may differ after all
                return read(like=self._first[0] if self._first else None)
        return read()


class _RemoteStream(io.RawIOBase):
    """A file on the hub. The further it has been read, the more each request fetches."""

    def __init__(self, repository: Repository, file: RemoteFile) -> None:
        self._repository, self._file, self._position = repository, file, 0
        self._blocks: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        index, within = divmod(self._position, _BLOCK_BYTES)
        if index not in self._blocks and self._position < self._file.size:
            start, count = index * _BLOCK_BYTES, min(max(1, len(self._blocks) - 2), _MOST_BLOCKS_AT_ONCE)
            data = self._repository.read_range(self._file, start, min(count * _BLOCK_BYTES, self._file.size - start))
            self._blocks |= {
                index + at // _BLOCK_BYTES: data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES)
            }
        data = self._blocks.get(index, b"")[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
