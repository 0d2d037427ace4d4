"""What one model of the library is, and how its folder, its **home**, is laid out:

    NAME/model.json    the entry, which says where the files are and where they came from
    NAME/.model.json   a spare copy of the entry
    NAME/source/       a downloaded checkpoint or GGUF file, kept so that it can be converted for another provider
    NAME/cpu/          a conversion, which is a whole GenAI folder; likewise dml/ and webgpu/
    NAME/ready/        a downloaded GenAI folder

A folder that belongs to the user is only ever read.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engine.base.errors import TooNewError, UserError, describe
from engine.base.files import disk_bytes, write_json
from engine.base.formats import JsonFormat
from engine.case import ModelRef
from engine.models import conversions
from engine.models.folder import file_hashes
from engine.models.names import Precision, cached_repository
from engine.providers.table import PROVIDERS, provider_named

LIBRARY_VERSION = 1
ENTRY_NAME, SPARE_NAME = "model.json", ".model.json"
CHECKPOINT, READY, SPELLED_OUT = "source", "ready", "spelled-out"
LAYOUTS = tuple(provider.name for provider in PROVIDERS)


class ModelEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a model's model.json, which says where its files are and where they came from.

    Paths are relative to the entry's folder when the files are ours, and absolute when they are the user's.
    """

    version: int = LIBRARY_VERSION
    folder: str  # the GenAI folder; for a converted model, the first one made
    checkpoint: str | None = None  # set only for a model that we convert: a folder, or a GGUF file of the user's
    precision: Precision | None = None  # None for a GGUF file that keeps its own
    source: str | None = None  # its address on the hub, if it was downloaded
    revision: str | None = None  # the commit that was downloaded
    fingerprint: str | None = None  # of a checkpoint of the user's, who may put other weights in its place
    quantisation: str | None = None  # of a GGUF file, such as Q4_K_M
    has_own_defaults: bool = False  # see engine.models.defaults; an entry of an earlier release lacks this
    is_encoder: bool = False  # it makes embeddings, and cannot chat

    def is_same_model(self, other: "ModelEntry") -> bool:
        """Return whether two entries have the same origin. A revision or fingerprint that is unknown matches any."""
        details = (self.revision, other.revision), (self.fingerprint, other.fingerprint)
        return (self.origin, self.precision) == (other.origin, other.precision) and all(
            None in pair or pair[0] == pair[1] for pair in details
        )

    @property
    def origin(self) -> str:
        """The address or the path that the model was added from."""
        return self.source or self.checkpoint or self.folder


_ENTRY_FORMAT = JsonFormat(ModelEntry, LIBRARY_VERSION)


@dataclass(frozen=True)
class Model:
    """A model in the library, or a GenAI folder that the user named by its path. `home` holds its entry."""

    name: str
    home: Path
    entry: ModelEntry
    entry_problem: str | None = None  # why `entry` had to be read from the spare copy

    @property
    def is_ours(self) -> bool:
        """Whether we downloaded or converted its GenAI folders, as opposed to using the user's folder in place."""
        return not Path(self.entry.folder).is_absolute()

    @property
    def path(self) -> Path:
        """The model's GenAI folder. Of a model with several conversions, it is the one that was made first."""
        folder = self.home / self.entry.folder
        return conversions.folder_in_use(folder) if self.is_ours else folder

    @property
    def folders(self) -> dict[str, Path]:
        """All of the model's GenAI folders by name, starting with `path`."""
        others = {name: conversions.folder_in_use(self.home / name) for name in LAYOUTS if self.entry.checkpoint}
        return {self.entry.folder: self.path} | {name: path for name, path in others.items() if path.exists()}

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint that it is converted from, which may be gone."""
        return conversions.folder_in_use(self.home / self.entry.checkpoint) if self.entry.checkpoint else None

    @property
    def size_bytes(self) -> int:
        """The size of the files in `path`."""
        with contextlib.suppress(OSError):  # it was removed meanwhile
            return sum(file.stat().st_size for file in self.path.glob("*") if file.is_file())
        return 0

    @property
    def disk_bytes(self) -> int:
        """All the disk space that it takes: its checkpoint if we downloaded that, and each of its GenAI folders."""
        return disk_bytes(self.home) + (0 if self.is_ours or self.path == self.home else self.size_bytes)

    @property
    def repository(self) -> str | None:
        """The Hugging Face repository that the weights came from, as OWNER/NAME, or None if that is not known."""
        if self.entry.source:
            return "/".join(self.entry.source.split("/")[:2])
        return cached_repository(self.home / (self.entry.checkpoint or self.entry.folder))

    def path_for(self, provider: str) -> Path:
        """Return the folder to load for `provider`, which may not exist until `Library.prepare` has converted it.

        If the checkpoint is gone, a GPU provider that can run the CPU's graphs borrows the first conversion.
        """
        if not self.checkpoint:
            return self.path
        own = conversions.folder_in_use(self.home / provider)
        can_have = own.exists() or self.checkpoint.exists()
        can_borrow = provider_named(provider).is_gpu and provider_named(provider).runs_cpu_graphs
        return self.path if can_borrow and not can_have else own

    def present_path_for(self, provider: str) -> Path:
        """Return `path_for`, or until that is converted the first folder, which has the same tokenizer and shape."""
        return path if (path := self.path_for(provider)).exists() else self.path

    def reference(self, provider: str) -> ModelRef:
        """Return what identifies this model in a Case, including the hashes of its files for `provider`.

        It reads every file, so it takes a second or two for each gigabyte.
        """
        path, entry = self.path_for(provider), self.entry
        return ModelRef(
            self.name, entry.source, entry.revision, entry.precision, file_hashes(path) if path.is_dir() else {}
        )


class LostEntryError(UserError):
    """Neither copy of a model's entry can be read, so nothing says what the files in its home are."""


def homes_in(root: Path) -> list[Path]:
    """Return the folders of the library at `root` that are ours, by name. The user's own folders are passed over."""
    found = (path for path in root.glob("[!.]*") if _is_home(path))
    return sorted(found, key=lambda path: path.name.casefold())


def read_model(home: Path) -> Model:
    """Read the entry in `home`, or else its spare. Raises a LostEntryError, or a TooNewError."""
    try:
        return Model(home.name, home, _ENTRY_FORMAT.read(home / ENTRY_NAME))
    except TooNewError:
        raise
    except (UserError, OSError) as error:
        state = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({describe(error)[:200]})"
    problem = f"The {ENTRY_NAME} of the model {home.name} {state}."
    try:
        return Model(home.name, home, _ENTRY_FORMAT.read(home / SPARE_NAME), problem)
    except (UserError, OSError):
        raise LostEntryError(f"{problem} Add or download the model again, or remove it.") from None


def write_entry(home: Path, entry: ModelEntry) -> None:
    for name in SPARE_NAME, ENTRY_NAME:
        write_json(home / name, entry)


def _is_home(path: Path) -> bool:
    try:
        names = {child.name for child in path.iterdir()}
    except OSError:
        return False
    ours = {CHECKPOINT, READY, SPELLED_OUT, *LAYOUTS}
    is_only_ours = all(name in ours or name.removeprefix(".").removesuffix(".new") in ours for name in names)
    return bool(names & {ENTRY_NAME, SPARE_NAME}) or is_only_ours
