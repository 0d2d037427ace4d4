"""Find models that other programs have already downloaded. Their files are only ever read."""

import contextlib
import os
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.models.folder import CONFIG_NAME
from engine.models.gguf import files, ollama
from engine.models.library import Library
from engine.models.names import natural_name

_DEEPEST = 7  # how many levels of folders are searched below a cache
_OLLAMA_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")


class Found(msgspec.Struct, frozen=True):
    """A GenAI folder or a GGUF file in another program's cache. `owner` is that program's name."""

    name: str
    path: Path
    owner: str


def caches() -> dict[str, Path]:
    """Return the folders in which other programs keep models under their own names, by each program's name."""
    from huggingface_hub import constants  # slow to import, and only this needs it

    return {
        "Hugging Face": Path(constants.HF_HUB_CACHE),
        "AI Dev Gallery": Path.home() / ".cache" / "aigallery",
        "Foundry Local": Path.home() / ".foundry" / "cache" / "models",
        "AI Toolkit": Path.home() / ".aitk" / "models",
        "LM Studio": _lm_studio_folder(),
    }


def discover(library: Library) -> list[Found]:
    """Return the models in other programs' caches that are not in the library yet."""
    known = {path for model in library.models() for path in (model.path, model.checkpoint)}
    found = [each for owner, root in caches().items() for each in _models_below(root, owner)]
    for store in _ollama_stores():
        found += [Found(m.name, m.blob, "Ollama") for m in ollama.models_in_store(store) if m.blob.is_file()]
    by_place = {each.path.parent.resolve() / each.path.name: each for each in reversed(found)}
    return [each for place, each in reversed(by_place.items()) if not {place, place.resolve()} & known]


def _models_below(root: Path, owner: str) -> Iterator[Found]:
    for folder, children, names in os.walk(root):
        path = Path(folder)
        if CONFIG_NAME in names:
            yield Found(natural_name(path), path, owner)
        yield from (
            Found(files.stem_of(name), path / name, owner) for name in sorted(filter(files.is_model_name, names))
        )
        is_deep = len(path.relative_to(root).parts) >= _DEEPEST
        children[:] = [] if is_deep else sorted(c for c in children if not c.startswith(("blobs", "datasets--", ".")))


def _lm_studio_folder() -> Path:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(OSError, ValueError):
        homes[:0] = map(Path, (Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip().splitlines()[:1])
    home = next(filter(os.path.isdir, homes), homes[0])
    with contextlib.suppress(UserError, OSError):
        chosen = read_json(home / "settings.json", dict[str, Any]).get("downloadsFolder")
        if chosen and isinstance(chosen, str):
            return Path(chosen)
    return home / "models"


def _ollama_stores() -> list[Path]:
    stores = [os.environ.get("OLLAMA_MODELS"), Path.home() / ".ollama" / "models", _OLLAMA_SERVICE_STORE]
    data = (
        os.environ.get("LOCALAPPDATA", "") if sys.platform == "win32" else Path.home() / "Library/Application Support"
    )
    # Opened as immutable, because even a reader would otherwise make files beside the desktop app's database.
    address = f"{Path(data, 'Ollama', 'db.sqlite').absolute().as_uri()}?immutable=1"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{address}&mode=ro", uri=True)) as database,
    ):
        stores += [str(chosen) for (chosen,) in database.execute("SELECT models FROM settings") if chosen]
    return [Path(store) for store in stores if store]
