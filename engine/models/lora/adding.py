"""Bring a LoRA adapter into the store, and find the stored ones that fit a model."""

from pathlib import Path

from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.models.folder import open_folder
from engine.models.library import Model
from engine.models.lora.base_model import open_base
from engine.models.lora.mounting import fit, fitting
from engine.models.lora.store import AdapterStore, download_adapter, read_adapter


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


def adapters_that_fit(store: AdapterStore, model: Model) -> list[str]:
    """Return the names of the stored adapters that can be used with a model."""
    return list(fitting(store, model, open_base(open_folder(model.path))))
