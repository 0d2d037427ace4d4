"""Find GenAI models that other programs have already downloaded, so that they can be used where they are."""

import os
from pathlib import Path

import msgspec

from engine.models.folder import CONFIG_NAME
from engine.models.library import Library
from engine.models.names import natural_name

_DEEPEST = 7  # how many levels of folders are searched below a cache


class Found(msgspec.Struct, frozen=True):
    """A GenAI folder in another program's cache. `owner` is that program's name."""

    name: str
    path: Path
    owner: str


def caches() -> dict[str, Path]:
    """Return the folders in which other programs keep their models, by each program's name."""
    from huggingface_hub import constants  # slow to import, and only this needs it

    return {
        "Hugging Face": Path(constants.HF_HUB_CACHE),
        "AI Dev Gallery": Path.home() / ".cache" / "aigallery",
        "Foundry Local": Path.home() / ".foundry" / "cache" / "models",
        "AI Toolkit": Path.home() / ".aitk" / "models",
    }


def discover(library: Library) -> list[Found]:
    """Return the GenAI models in other programs' caches that are not in the library yet."""
    known, found = {model.path for model in library.models()}, []
    for owner, root in caches().items():
        for folder, children, files in os.walk(root):
            path = Path(folder)
            if CONFIG_NAME in files and path.resolve() not in known:
                found.append(Found(natural_name(path), path, owner))
            is_deep = len(path.relative_to(root).parts) >= _DEEPEST
            children[:] = (
                [] if is_deep else sorted(c for c in children if not c.startswith(("blobs", "datasets--", ".")))
            )
    return found
