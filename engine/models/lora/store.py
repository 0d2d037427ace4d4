"""The adapters that the user has: NAME/adapter.json, and the weights in our one form beside it."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engine.base.errors import UserError
from engine.base.files import publish, write_json
from engine.base.formats import JsonFormat
from engine.events import Reporter
from engine.models.lora.matrices import AdapterError, Lora, named_tensors, pair_up
from engine.models.names import legal_name, require_name

ADAPTERS_VERSION = 1
ENTRY_NAME, WEIGHTS_NAME = "adapter.json", "weights.safetensors"
SIZE_LIMIT_BYTES = 4 * 2**30


class AdapterEntry(msgspec.Struct, frozen=True, kw_only=True):
    version: int = ADAPTERS_VERSION
    source: str
    base_model: str | None = None
    rank: int
    modules: list[str]


_ENTRY_FORMAT = JsonFormat(AdapterEntry, ADAPTERS_VERSION)


@dataclass(frozen=True)
class LoraAdapter:
    name: str
    entry: AdapterEntry
    lora: Lora


class AdapterStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self) -> list[str]:
        return sorted((path.parent.name for path in self.root.glob(f"[!.]*/{ENTRY_NAME}")), key=str.casefold)

    def entry(self, name: str) -> AdapterEntry:
        return _ENTRY_FORMAT.read(self.root / name / ENTRY_NAME)

    def stamp(self, name_or_path: str) -> tuple[str, int]:
        """Changes when the adapter does."""
        path = self.root / name if (name := self._stored(name_or_path)) else Path(name_or_path).expanduser()
        files = list(path.iterdir()) if path.is_dir() else [path]
        return name_or_path, max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)

    def open(self, name_or_path: str) -> LoraAdapter:
        """A stored adapter, or one that is read from where it lies."""
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        if name := self._stored(name_or_path):
            try:
                return LoraAdapter(name, self.entry(name), pair_up(load_file(self.root / name / WEIGHTS_NAME), name))
            except SafetensorError as error:
                raise AdapterError(f"The stored copy of {name} is damaged. Remove it and add it again.") from error
        if not name_or_path or not Path(name_or_path).expanduser().exists():
            raise UserError(f"There is no adapter named '{name_or_path}', and no such path. {self._offer()}")
        return read_adapter(Path(name_or_path))

    def save(self, adapter: LoraAdapter, name: str | None) -> str:
        import numpy as np
        from safetensors.numpy import save_file

        name = require_name(name) if name is not None else legal_name(adapter.name)
        existing = self._stored(name)
        if existing and self.entry(existing).source != adapter.entry.source:
            raise UserError(f"Another adapter is named '{existing}'. Choose another name, or remove that one first.")
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.root) as scratch:
            folder = Path(scratch, "new")
            write_json(folder / ENTRY_NAME, adapter.entry)
            tensors = {key: np.ascontiguousarray(matrix) for key, matrix in named_tensors(adapter.lora).items()}
            save_file(tensors, folder / WEIGHTS_NAME)
            if existing:  # the same adapter, trained further
                folder = publish(folder, Path(scratch, "flushed"))  # slow, and can fail, so the old copy goes after it
                (self.root / existing).rename(Path(scratch, "old"))
            publish(folder, self.root / name)
        return name

    def remove(self, name: str) -> str:
        stored = self._stored(name)
        if stored is None:
            raise UserError(f"There is no adapter named '{name}'. {self._offer()}")
        shutil.rmtree(self.root / stored)
        return stored

    def _stored(self, name: str) -> str | None:
        return next((stored for stored in self.names() if stored.casefold() == name.casefold()), None)

    def _offer(self) -> str:
        return (
            f"The adapters are: {', '.join(self.names())}." if self.names() else "Add one with 'dmlchat adapters add'."
        )


def is_adapter(path: Path) -> bool:
    return path.suffix == ".onnx_adapter" or ((path if path.is_dir() else path.parent) / "adapter_config.json").exists()


def read_adapter(path: Path, source: str | None = None) -> LoraAdapter:
    from engine.models.lora import container, peft

    path = path.expanduser().absolute()
    path = path.parent if path.name in (peft.CONFIG_NAME, peft.WEIGHTS_NAME) else path
    weights = path if path.is_file() else path / peft.WEIGHTS_NAME
    if weights.is_file() and weights.stat().st_size > SIZE_LIMIT_BYTES:
        raise AdapterError(f"{weights} is larger than the limit of 4 GB. Merge it into its base model instead.")
    if path.is_file():
        name, (lora, base_model) = path.stem, (pair_up(container.read_container(path), path), None)
    else:
        name, (lora, base_model) = path.resolve().name, peft.read_peft(path)
    rank, modules = max(len(pair.b) for pair in lora.values()), sorted({place.module for place in lora})
    return LoraAdapter(
        name, AdapterEntry(source=source or str(path), base_model=base_model, rank=rank, modules=modules), lora
    )


def download_adapter(text: str, downloads: Path, report: Reporter) -> LoraAdapter:
    from engine.models.hub import Repository, parse_address
    from engine.models.lora import peft

    repository = Repository(address := parse_address(text))
    files = {file.path.name: file for file in repository.files_in(address.subfolder)}
    folder = downloads / repository.key
    packed = [name for name in files if name.endswith(".onnx_adapter")]
    if peft.CONFIG_NAME in files:
        repository.download([files[peft.CONFIG_NAME]], folder, lambda _: None)
        peft.read_config(folder)  # refuse before the weights
        repository.download([files[name] for name in (peft.WEIGHTS_NAME,) if name in files], folder, report)
        adapter = read_adapter(folder, str(address))
    elif len(packed) == 1:
        repository.download([files[packed[0]]], folder, report)
        adapter = read_adapter(folder / packed[0], str(address))
    else:
        raise AdapterError(f"{address} holds no {peft.CONFIG_NAME}, and not one .onnx_adapter. Check the address.")
    shutil.rmtree(folder)
    return LoraAdapter(str(address).rpartition("/")[2], adapter.entry, adapter.lora)
