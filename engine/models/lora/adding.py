"""Bring a LoRA adapter from the disk or from the hub into the store."""

import shutil
from pathlib import Path

from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.models.folder import open_folder
from engine.models.hub import Repository, parse_address
from engine.models.library import Model
from engine.models.lora import peft
from engine.models.lora.base_model import open_base
from engine.models.lora.matrices import AdapterError
from engine.models.lora.mounting import fit
from engine.models.lora.store import AdapterStore, LoraAdapter, read_adapter


def add_adapter(
    store: AdapterStore, source: str, model: Model | None, name: str | None, downloads: Path, report: Reporter
) -> str:
    """Store the adapter at a path or in a repository, and return its name. Given a `model`, it has to fit that."""
    path = Path(source).expanduser()
    if not path.exists() and (path.is_absolute() or source.startswith(".") or "/" not in source):
        raise UserError(f"There is no file or folder {source}. Check the path, or give OWNER/NAME on the hub.")
    adapter = read_adapter(path) if path.exists() else download_adapter(source, downloads, report)
    if model:
        fit(adapter, model, open_base(open_folder(model.path)))
    return store.save(adapter, name)


def download_adapter(text: str, downloads: Path, report: Reporter) -> LoraAdapter:
    """Download and read the adapter at the hub address `text`. Its files are deleted once they have been read."""
    repository = Repository(address := parse_address(text))
    files = {file.path.name: file for file in repository.files_in(address.subfolder)}
    folder = downloads / repository.key
    packed = [name for name in files if name.endswith(".onnx_adapter")]
    if peft.CONFIG_NAME in files:
        repository.download([files[peft.CONFIG_NAME]], folder, lambda _: None)
        peft.read_config(folder)  # refuse an unsupported adapter before downloading its weights
        repository.download([files[name] for name in (peft.WEIGHTS_NAME,) if name in files], folder, report)
        adapter = read_adapter(folder, str(address))
    elif len(packed) == 1:
        repository.download([files[packed[0]]], folder, report)
        adapter = read_adapter(folder / packed[0], str(address))
    else:
        raise AdapterError(f"{address} holds no {peft.CONFIG_NAME}, and not one .onnx_adapter. Check the address.")
    shutil.rmtree(folder)
    return LoraAdapter(str(address).rpartition("/")[2], adapter.entry, adapter.lora)
