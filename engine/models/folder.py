"""Read a GenAI model folder, which is one that holds genai_config.json, without importing the runtime."""

import contextlib
import copy
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine.base.errors import UserError
from engine.base.files import JSON_LIMIT_BYTES, convert_json, read_limited
from engine.models.allowed_options import VettedConfig, plain_provider_name, vet
from engine.models.config_json import parse_config
from engine.models.confinement import require_inside
from engine.models.gguf.files import is_gguf
from engine.models.names import DIRECT_ONLY_TYPE
from engine.models.traits import TRAITS_NAME, Traits, read_traits
from engine.providers.devices import CPU
from engine.providers.table import provider_named

CONFIG_NAME = "genai_config.json"
# In the path of a variant, each of these says that it was made for that provider.
_PROVIDER_WORDS = ("cuda", "directml", "dml", "webgpu", "qnn", "openvino", "vitis", "tensorrt", "trt-rtx", "rocm")


class SessionOptions(msgspec.Struct):
    provider_options: list[dict[str, Any]] = []
    intra_op_num_threads: int | None = None


class InputNames(msgspec.Struct):
    input_ids: str = "input_ids"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"


class Decoder(msgspec.Struct):
    filename: str = ""
    inputs: InputNames = msgspec.field(default_factory=InputNames)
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
    config: Config = field(compare=False)
    stamp: object  # changes when any of its files does: see `stamp_of`
    config_sha256: str
    document: dict[str, Any] = field(compare=False)  # all of genai_config.json; not to be changed
    vetted: VettedConfig = field(compare=False)  # likewise, with only the options that are allowed
    is_plain_utf8: bool  # Notepad can add a byte-order mark, or save the file as UTF-16
    is_unambiguous: bool  # the runtime, given the folder, would read exactly `document`
    traits: Traits = field(compare=False)

    @property
    def is_direct_only(self) -> bool:
        """Whether it is one of our conversions that GenAI cannot run."""
        return self.config.model.type == DIRECT_ONLY_TYPE

    def for_direct(self) -> "GenaiFolder":
        """Return the folder as the backend `direct` sees it, which may allow a longer context than GenAI does."""
        model = replace(
            self.config.model, context_length=self.traits.direct_context_length or self.config.model.context_length
        )
        return dataclasses.replace(self, config=replace(self.config, model=model))

    @property
    def graph_path(self) -> Path:
        """The decoder's graph. Raises a UserError if the decoder has no single graph, or if that is not its own."""
        if not (name := self.config.model.decoder.filename):
            raise UserError(f"{self.path} has no single graph for its decoder, which this needs. Choose another model.")
        require_inside(self.path, [name])
        return self.path / name

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.config.model.eos_token_id
        return [tokens] if isinstance(tokens, int) else tokens

    def raw_config(self) -> dict[str, Any]:
        """Return the whole of genai_config.json, as it was written. It is for showing, and never for the runtime."""
        return copy.deepcopy(self.document)

    def safe_config(self) -> dict[str, Any]:
        """Return the whole of genai_config.json, without the options that are not allowed."""
        return copy.deepcopy(self.vetted.config)

    def config_for_runtime(self) -> dict[str, Any] | None:
        """Return `safe_config`, or None if the runtime would read just that from the folder by itself."""
        reads_the_same = self.is_plain_utf8 and self.is_unambiguous and self.vetted.config == self.document
        return None if reads_the_same else self.safe_config()


def open_folder(path: Path) -> GenaiFolder:
    """Read a GenAI folder's configuration, or raise a UserError that says what `path` is instead."""
    if not (file := path / CONFIG_NAME).is_file():
        raise UserError(_why_not_a_model(path))
    with file.open("rb") as stream:
        data = read_limited(stream, JSON_LIMIT_BYTES, file)
    document, repeats_keys = parse_config(data, file)
    config = convert_json(document, Config, file)
    is_plain_utf8 = data[:2].isascii() and b"\0" not in data[:2]
    # GenAI reads escapes in its own way, and takes a manifest.json as an order to load another folder's configuration.
    is_unambiguous = not repeats_keys and b"\\" not in data and not os.path.lexists(path / "manifest.json")
    digest = hashlib.sha256(data).hexdigest()
    require_inside(path, [TRAITS_NAME])
    vetted, traits = vet(document), read_traits(path)
    return GenaiFolder(path, config, stamp_of(path), digest, document, vetted, is_plain_utf8, is_unambiguous, traits)


def is_direct_only(path: Path) -> bool:
    """Return whether GenAI cannot run the model in a folder. For one that cannot be read, that is not known."""
    with contextlib.suppress(UserError, OSError):
        return open_folder(path).is_direct_only
    return False


def stamp_of(path: Path) -> object:
    """Return a cheap value that changes when a file in the folder does, dot-files apart."""
    return str(path), hash(tuple(file_stamp(file) for file in sorted(path.glob("[!.]*")) if file.is_file()))


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return a cheap value that changes when a file does, even if a copying tool gives it the old size and time."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def variants_in(path: Path) -> list[Path]:
    """Return the GenAI folders up to three levels below `path`. A repository often has one for each device."""
    return sorted(config.parent for depth in (1, 2, 3) for config in path.glob("*/" * depth + CONFIG_NAME))


def variant_configs(path: Path) -> dict[str, bytes]:
    """Return the variants below `path` as `choose_variant` takes them, by their paths relative to it."""
    configs = {}
    for variant in variants_in(path):
        configs[name := variant.relative_to(path).as_posix()] = b""
        if (variant / CONFIG_NAME).is_file():
            with contextlib.suppress(OSError), (variant / CONFIG_NAME).open("rb") as file:
                configs[name] = file.read(JSON_LIMIT_BYTES)
    return configs


def choose_variant(variants: Mapping[str, bytes], provider: str) -> str | None:
    """Return the one of a repository's GenAI folders that suits `provider` best, or None if none does.

    `variants` maps each folder's path to the content of its genai_config.json. The provider that this names decides.
    The path decides among equals, and where the content names no provider or cannot be parsed.
    """
    wanted = provider_named(provider)
    words = wanted.variant_words
    takes_cpu_models = CPU in words
    ranked = []
    for variant in variants:
        named = _providers_named(variants[variant])
        path = variant.lower()
        word = next((index for index, word in enumerate(words) if word in path), len(words))
        is_for_another = any(other in path for other in _PROVIDER_WORDS if other not in words)
        if named:
            rank = 0 if provider in named else None
        elif word < len(words) and not is_for_another:
            rank = 1
        else:  # a plain name such as "int4", where a configuration without a provider means the CPU
            rank = 2 if named is not None and takes_cpu_models and not is_for_another and "gpu" not in path else None
        if rank is not None:
            ranked.append((rank, word, variant))
    return min(ranked)[2] if ranked else None


def _providers_named(content: bytes) -> set[str] | None:
    """Return the providers other than the CPU that a decoder or its stages name, or None if `content` is no config."""
    try:
        decoder = parse_config(content, CONFIG_NAME)[0]["model"]["decoder"]
        parts = [decoder, *(stage for group in decoder.get("pipeline", []) for stage in group.values())]
        entries = [entry for part in parts for entry in part.get("session_options", {}).get("provider_options", [])]
        return {plain_provider_name(name) for entry in entries for name in entry} - {CPU}
    except (UserError, KeyError, TypeError, AttributeError):
        return None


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
    if is_gguf(path) or any(path.glob("*.gguf")):
        return f'{path} is a GGUF model. Convert it first, with: dmlchat models add "{path}"'
    if path.is_file() and path.suffix.lower() == ".onnx":
        return (
            f'{path} is a bare ONNX file. To test it on a device, run: dmlchat probe "{path}". For a chat model, '
            f"choose the folder that holds {CONFIG_NAME}."
        )
    if not path.is_dir():
        return f"{path} is a file. Choose the folder that holds {CONFIG_NAME}."
    if is_checkpoint(path):
        return f'{path} is a Hugging Face checkpoint. Convert it first, with: dmlchat models add "{path}"'
    if (path / "config.json").is_file() and any(path.glob("*.bin")):
        return f"{path} is a PyTorch checkpoint in .bin files. Get its safetensors version, which DML Chat converts."
    if variants := variants_in(path):
        return f"{path} holds models in subfolders. Choose one of them: {', '.join(map(str, variants[:8]))}"
    return f"{path} has no {CONFIG_NAME}. Choose a GenAI model folder, a GGUF file, or a checkpoint in safetensors."
