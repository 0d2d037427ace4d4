"""Read a GenAI model folder, which is one that holds genai_config.json, without importing the runtime."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.providers.table import provider_named

CONFIG_NAME = "genai_config.json"


class SessionOptions(msgspec.Struct):
    provider_options: list[dict[str, Any]] = []
    intra_op_num_threads: int | None = None


class Decoder(msgspec.Struct):
    filename: str = ""
    num_hidden_layers: int = 0
    num_attention_heads: int = 0
    num_key_value_heads: int = 0
    head_size: int = 0
    session_options: SessionOptions = msgspec.field(default_factory=SessionOptions)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class ModelSection(msgspec.Struct):
    type: str
    vocab_size: int
    context_length: int
    decoder: Decoder
    eos_token_id: int | list[int] = []


class Search(msgspec.Struct):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    past_present_share_buffer: bool = False


class Config(msgspec.Struct):
    """The parts of genai_config.json that we read. The structs above it are its sections."""

    model: ModelSection
    search: Search = msgspec.field(default_factory=Search)


@dataclass(frozen=True)
class GenaiFolder:
    """A model folder whose configuration has been read and checked."""

    path: Path
    config: Config
    stamp: object  # changes when any of its files does: see `stamp_of`

    @property
    def graph_path(self) -> Path:
        return self.path / self.config.model.decoder.filename

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.config.model.eos_token_id
        return [tokens] if isinstance(tokens, int) else tokens

    def raw_config(self) -> dict[str, Any]:
        """Read the whole of genai_config.json, including the keys that `Config` leaves out."""
        return read_json(self.path / CONFIG_NAME, dict[str, Any])

    def config_for_runtime(self) -> dict[str, Any] | None:
        """Return the configuration to hand to the runtime if it would refuse the file's encoding, and otherwise None.

        Notepad can add a byte-order mark, or save the file as UTF-16.
        """
        start = (self.path / CONFIG_NAME).read_bytes()[:2]
        return None if start.isascii() and b"\0" not in start else self.raw_config()


def open_folder(path: Path) -> GenaiFolder:
    """Read a GenAI folder's configuration, or raise a UserError that says what `path` is instead."""
    if not (path / CONFIG_NAME).is_file():
        raise UserError(_why_not_a_model(path))
    return GenaiFolder(path, read_json(path / CONFIG_NAME, Config), stamp_of(path))


def stamp_of(path: Path) -> object:
    """Return a cheap value that changes when the size or the time of a file in the folder does, dot-files apart."""
    files = sorted(file for file in path.glob("[!.]*") if file.is_file())
    return str(path), hash(tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)))


def variants_in(path: Path) -> list[Path]:
    """Return the GenAI folders up to three levels below `path`. A repository often has one for each device."""
    return sorted(config.parent for depth in (1, 2, 3) for config in path.glob("*/" * depth + CONFIG_NAME))


def choose_variant(variants: list[str], provider: str) -> str | None:
    """Return the one of a repository's GenAI folders whose name suits `provider` best, or None if none does."""
    words = provider_named(provider).variant_words
    named = (v for word in words for v in variants if word in v.lower() and "cuda" not in v.lower())
    return next(named, None)


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a Hugging Face checkpoint with safetensors weights, which needs converting."""
    return (path / "config.json").is_file() and any(path.glob("*.safetensors")) and not (path / CONFIG_NAME).exists()


def file_hashes(path: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in a folder by its name, leaving out dot-files."""
    return {file.name: sha256(file) for file in sorted(path.iterdir()) if file.is_file() and file.name[0] != "."}


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _why_not_a_model(path: Path) -> str:
    if not path.exists():
        return f"The model folder {path} is gone. Reconnect its drive, or remove the model and add it again."
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        return f"{path} is a GGUF model, which ONNX Runtime cannot run. Get the ONNX or the safetensors version."
    if not path.is_dir():
        return f"{path} is a file. Choose the folder that holds {CONFIG_NAME}."
    if is_checkpoint(path):
        return f'{path} is a Hugging Face checkpoint. Convert it first, with: dmlchat models add "{path}"'
    if (path / "config.json").is_file() and any(path.glob("*.bin")):
        return f"{path} is a PyTorch checkpoint in .bin files. Get its safetensors version, which we can convert."
    if variants := variants_in(path):
        return f"{path} holds models in subfolders. Choose one of them: {', '.join(map(str, variants[:8]))}"
    return f"{path} has no {CONFIG_NAME}. Choose a GenAI model folder, or a checkpoint with .safetensors weights."
