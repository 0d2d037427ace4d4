"""Keep the user's LoRA adapters, each in a folder NAME that holds adapter.json and weights.safetensors.

The weights are stored in the form that engine.models.lora.matrices describes, whichever format they came in.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine.base.errors import UserError, describe
from engine.base.files import delete, publish, write_json
from engine.base.formats import JsonFormat
from engine.base.staging import Staging, set_aside
from engine.models.names import legal_name, require_name

if TYPE_CHECKING:
    from engine.models.lora.matrices import Lora

ADAPTERS_VERSION = 1
ENTRY_NAME, WEIGHTS_NAME = "adapter.json", "weights.safetensors"


class AdapterEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The content of adapter.json: where an adapter came from, its highest rank, and the projections it changes."""

    version: int = ADAPTERS_VERSION
    source: str
    base_model: str | None = None
    rank: int
    modules: list[str]


_ENTRY_FORMAT = JsonFormat(AdapterEntry, ADAPTERS_VERSION)


@dataclass(frozen=True)
class LoraAdapter:
    """An adapter whose matrices have been read into memory."""

    name: str
    entry: AdapterEntry
    lora: "Lora"


class AdapterStore:
    """Lists, reads, saves and removes the adapters under one folder. Names are matched whatever their capitals."""

    def __init__(self, root: Path) -> None:
        self.root, self.staging = root, Staging.at(root)

    def names(self) -> list[str]:
        """Return the names of all stored adapters, damaged ones included."""
        return sorted((path.name for path in self.root.glob("[!.]*") if _is_stored(path)), key=str.casefold)

    def entry(self, name: str) -> AdapterEntry:
        try:
            return _ENTRY_FORMAT.read(self.root / name / ENTRY_NAME)
        except FileNotFoundError as error:
            raise UserError(f"The stored copy of {name} has no {ENTRY_NAME}. Remove it and add it again.") from error

    def outline(self, name: str, *, with_ranks: bool = False) -> "Lora":
        """Return zeros in the shapes of a stored adapter, from its header. Unless `with_ranks`, each has rank 1."""
        from engine.models.lora import weight_files  # imports numpy and onnx, which the window starts without

        self.entry(name)
        return weight_files.read_outline(self.root / name / WEIGHTS_NAME, name, with_ranks)

    def damage(self, name: str) -> str | None:
        """Return why a stored adapter cannot be used, or None if its files are whole."""
        try:
            self.outline(name)
        except (UserError, OSError) as error:
            return describe(error)
        return None

    def stamp(self, name_or_path: str) -> tuple[str, int]:
        """Return a cheap value that changes when the adapter's files do, for use as a cache key."""
        path = self.root / name if (name := self._stored(name_or_path)) else Path(name_or_path).expanduser()
        files = [path, *path.glob("*")]
        return name_or_path, max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)

    def open(self, name_or_path: str) -> LoraAdapter:
        """Read the stored adapter of this name, or else the adapter at this path."""
        from engine.models.lora import weight_files  # imports numpy and onnx, which the window starts without

        if name := self._stored(name_or_path):
            return LoraAdapter(name, self.entry(name), weight_files.read_stored(self.root / name / WEIGHTS_NAME, name))
        if not name_or_path or not Path(name_or_path).expanduser().exists():
            raise UserError(f"There is no adapter named '{name_or_path}', and no such path. {self._offer()}")
        return read_adapter(Path(name_or_path))

    def save(self, adapter: LoraAdapter, name: str | None) -> str:
        """Store an adapter under `name`, or under its own name, and return the name that it got.

        It replaces a stored adapter of that name only if both came from the same source.
        """
        from engine.models.lora import weight_files  # imports numpy and onnx, which the window starts without

        name = require_name(name) if name is not None else legal_name(adapter.name)
        with self.staging.job(name, lambda _: None) as job:
            existing = self._stored(name)
            if existing and not self.damage(existing) and self.entry(existing).source != adapter.entry.source:
                raise UserError(
                    f"Another adapter is named '{existing}'. Choose another name, or remove that one first."
                )
            write_json(job.work / ENTRY_NAME, adapter.entry)
            weight_files.write_stored(adapter.lora, job.work / WEIGHTS_NAME)
            if not existing:
                return publish(job.work, self.root / name).name
            # It is the same adapter, trained further. Each file is replaced in one step, so a kill leaves a usable one.
            for file in WEIGHTS_NAME, ENTRY_NAME:
                publish(job.work / file, self.root / existing / file)
            return existing

    def remove(self, name: str) -> str:
        """Delete a stored adapter, and return its name as it was stored."""
        stored = self._stored(name)
        if stored is None:
            raise UserError(f"There is no adapter named '{name}'. {self._offer()}")
        delete(set_aside(self.root / stored))
        return stored

    def _stored(self, name: str) -> str | None:
        return next((stored for stored in self.names() if stored.casefold() == name.casefold()), None)

    def _offer(self) -> str:
        """Return a sentence for an error message, which says what adapters there are to choose from."""
        return (
            f"The adapters are: {', '.join(self.names())}." if self.names() else "Add one with 'dmlchat adapters add'."
        )


def _is_stored(folder: Path) -> bool:
    return (folder / ENTRY_NAME).exists() or (folder / WEIGHTS_NAME).exists()


def is_adapter(path: Path) -> bool:
    """Return whether `path` looks like an adapter: an .onnx_adapter file, a PEFT folder, or a file in one."""
    return path.suffix == ".onnx_adapter" or ((path if path.is_dir() else path.parent) / "adapter_config.json").exists()


def read_adapter(path: Path, source: str | None = None) -> LoraAdapter:
    """Read a PEFT folder or an .onnx_adapter file. `source` is recorded as its origin, in place of the path."""
    from engine.models.lora import weight_files  # imports numpy and onnx, which the window starts without

    path = weight_files.exported_path(path)
    lora, base_model = weight_files.read_exported(path)
    name = path.stem if path.is_file() else path.resolve().name
    rank, modules = max(len(pair.b) for pair in lora.values()), sorted({place.module for place in lora})
    return LoraAdapter(
        name, AdapterEntry(source=source or str(path), base_model=base_model, rank=rank, modules=modules), lora
    )
