"""Which GGUF files make one model: the parts of a split file, and the projector that holds its vision tower."""

import contextlib
import math
import re
from collections import Counter
from pathlib import Path

from engine.base.errors import UserError
from engine.models.gguf import ollama
from engine.models.gguf.header import FLOAT_TYPES, MAGIC, Header
from engine.models.names import Precision

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4))(?![a-z0-9])", re.I
)


def has_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """Return whether a file is meant as GGUF, by its name or, as Ollama's have no suffix, by its first bytes."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return has_gguf_name(path.name) or file.read(len(MAGIC)) == MAGIC
    return False


def is_projector_name(name: str) -> bool:
    return has_gguf_name(name) and "mmproj" in name.lower()


def is_model_name(name: str) -> bool:
    """Return whether a file's name is that of a model, or of a split model's first part."""
    return has_gguf_name(name) and not is_projector_name(name) and part_names(name)[0] == name


def part_names(name: str) -> list[str]:
    """Return the names of all parts of a split file, given any of them. Another file is its own only part."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    return [f"{name[: match.start(1)]}{number:05}{name[match.end(1) :]}" for number in range(1, int(match[2]) + 1)]


def stem_of(name: str) -> str:
    """Return a file's name without its suffix and the number of its part."""
    return _PART.sub("", name)[: -len(".gguf")] if has_gguf_name(name) else name


def quantisation_in(name: str) -> str | None:
    """Return the quantisation that a file's name states, such as Q4_K_M."""
    return next((found.upper() for found in reversed(_QUANTISATION.findall(stem_of(name)))), None)


def quantisation_of(header: Header) -> str:
    """Return a file's quantisation as its name states it, or else the type that most of its weights have."""
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[tensor.kind] += math.prod(tensor.shape)
    return quantisation_in(Path(header.name).name) or max(sizes, key=sizes.__getitem__, default="GGUF")


def precision_for(headers: list[Header], wanted: Precision | None) -> Precision | None:
    """Return the precision to convert a model at. A quantised one keeps its own, unless fp32 is to undo that."""
    is_quantised = any(tensor.kind not in FLOAT_TYPES for header in headers for tensor in header.tensors.values())
    return None if is_quantised and wanted != "fp32" else wanted


def models_in(folder: Path) -> list[Path]:
    """Return the GGUF models in a folder, each by its first part, even if that part is missing."""
    names = (part_names(path.name)[0] for path in folder.glob("[!.]*"))
    return [folder / name for name in sorted(set(filter(is_model_name, names)))]


def gguf_at(path: Path) -> Path | None:
    """Return the GGUF file that a path means: the file itself, or the only model in a folder without a checkpoint."""
    if is_gguf(path):
        return path.with_name(part_names(path.name)[0])
    found = models_in(path) if path.is_dir() and not any(path.glob("*.safetensors")) else []
    if len(found) > 1:
        raise UserError(f"{path} holds several models. Choose one of them: {', '.join(map(str, found[:8]))}")
    return found[0] if found else None


def parts_of(path: Path) -> list[Path]:
    """Return all parts of the model that a file belongs to, or raise a UserError that names a missing one."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise UserError(
            f"{stem_of(path.name)} is split into {len(parts)} files, and {missing} is missing. "
            "Put all of them into one folder."
        )
    return parts


def projectors_for(path: Path) -> list[Path]:
    """Return the files that may be a model's projector, with those first whose names are most like the model's."""
    if blob := ollama.model_at(path):
        return [blob.projector] if blob.projector else []
    stem, found = path.name.lower(), (each for each in path.parent.glob("[!.]*") if is_projector_name(each.name))

    def rank(projector: Path) -> tuple[int, str]:
        other = re.sub(r"mmproj[-_.]?", "", projector.name.lower())
        return -sum(stem.startswith(other[: end + 1]) for end in range(len(other))), projector.name

    return sorted(found, key=rank)


def name_of(path: Path) -> str:
    """Return the default name for the model in a file."""
    return blob.name if (blob := ollama.model_at(path)) else stem_of(path.name)
