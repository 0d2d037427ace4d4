"""Bring a LoRA adapter from the disk or from the hub into the store."""

from pathlib import Path

from engine.base.errors import UserError
from engine.base.progress import Progress, Reporter
from engine.models.entries import Model
from engine.models.folder import open_folder
from engine.models.hub import Repository, parse_address
from engine.models.lora import peft
from engine.models.lora.base_model import open_base, other_base_notice
from engine.models.lora.matrices import AdapterError
from engine.models.lora.store import AdapterStore, LoraAdapter, read_adapter


def add_adapter(store: AdapterStore, source: str, model: Model | None, name: str | None, report: Reporter) -> str:
    """Store the adapter at a path or in a repository, and return its name. Given a `model`, it has to fit that."""
    path = Path(source).expanduser()
    if not path.exists() and (path.is_absolute() or source.startswith(".") or "/" not in source):
        raise UserError(f"There is no file or folder {source}. Check the path, or give OWNER/NAME on the hub.")
    if path.exists():
        adapter = read_adapter(path)
    else:
        with store.staging.job(source, report) as job:
            adapter = _download(source, job.work, report)
    if model:
        open_base(open_folder(model.path)).fit(adapter.lora, adapter.name)
        if notice := other_base_notice(adapter.name, adapter.entry.base_model, model.repository):
            report(Progress(notice, is_notice=True))
    return store.save(adapter, name)


def _download(text: str, folder: Path, report: Reporter) -> LoraAdapter:
    """Download the adapter at the hub address `text` into `folder`, and read it."""
    repository = Repository(address := parse_address(text), report)
    files = {file.path.name: file for file in repository.files_in(address.subfolder)}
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
    return LoraAdapter(str(address).rpartition("/")[2], adapter.entry, adapter.lora)
