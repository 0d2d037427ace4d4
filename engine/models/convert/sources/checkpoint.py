"""Read a Hugging Face checkpoint: a folder with config.json, a tokenizer, and weights in safetensors files."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.models.confinement import indexed_shards, require_inside, shown
from engine.models.convert.config import Config
from engine.models.convert.families import FAMILIES
from engine.models.convert.families.family import Family
from engine.models.convert.sources import naming, source, vision
from engine.models.convert.sources.source import Source, UnsupportedModelError
from engine.models.convert.tensor import Tensors, stored_tensor
from engine.models.gguf.header import Placed
from engine.models.names import CHECKPOINT_FILES, TOKENIZER_FILES
from engine.models.traits import Sampling

_Json = dict[str, Any]


def open_checkpoint(folder: Path) -> Source:
    _shards_in(folder)  # before any file is read
    document = read_json(folder / "config.json", _Json)
    family, config = read_config(document, folder)
    stored = read_tensors(folder)
    processor = _optional(folder, "processor_config.json").get("image_processor")
    with source.explained(folder, is_gguf=False):
        tensors = naming.of_decoder(stored, family.checkpoint_names)
        decoder = family.describe(config, tensors)
        source.split_fused(decoder, tensors)
        family.arrange_checkpoint(decoder, tensors)
        processor = processor if isinstance(processor, dict) else _optional(folder, "preprocessor_config.json")
        tower = vision.of_checkpoint(document, processor, stored)
    settings = _given(_text_part(document)) | _given(_optional(folder, "generation_config.json"))
    search = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0}

    def write_tokenizer(out: Path) -> Any:
        copy_tokenizer(folder, out)
        return settings.get("eos_token_id", 0)

    return Source(
        name=str(folder),
        family=family,
        decoder=decoder if tower else source.for_text_only(decoder),
        tensors=tensors,
        vision=tower,
        is_gguf=False,
        is_embedder=(folder / "modules.json").is_file(),
        start_token=settings.get("bos_token_id", 0),
        search={name: settings.get(name, usual) for name, usual in search.items()},
        sampling=source.sampling_from(settings if settings.get("do_sample") else {}, Sampling()),
        write_tokenizer=write_tokenizer,
    )


def read_tensors(folder: Path) -> Tensors:
    """Return all tensors of a checkpoint, without reading their values."""
    return {name: tensor for shard in _shards_in(folder) for name, tensor in _tensors_in(shard).items()}


def read_config(document: _Json, model: object) -> tuple[Family, Config]:
    """Return the family and the settings in a config.json, or raise an UnsupportedModelError that names `model`."""
    text = _text_part(document)
    family = next((family for family in FAMILIES if text.get("model_type") in family.model_types), None)
    if family is None:
        raise UnsupportedModelError(
            f"its architecture is {shown(str(document.get('model_type') or 'not stated'))}", model
        )
    if (quantisation := text.get("quantization_config")) is not None and "mxfp4" not in str(quantisation):
        raise UnsupportedModelError("its weights are already quantised (quantization_config)", model)
    with source.explained(model, is_gguf=False):
        config = msgspec.convert(text, family.config)
        family.describe(config, {})
    return family, config


def _shards_in(folder: Path) -> list[Path]:
    """Return the files of weights, or raise a UserError if any of the checkpoint's files leads out of its folder."""
    shards = sorted(folder.glob("model*.safetensors"))
    require_inside(folder, [*(shard.name for shard in shards), *indexed_shards(folder), *CHECKPOINT_FILES])
    return shards


def _text_part(document: _Json) -> _Json:
    """Return the decoder's settings, which a model that can see has in a section of their own."""
    if not isinstance(text := document.get("text_config"), dict):
        return document
    usual = {"model_type": f"{document.get('model_type')}_text"}
    outer = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id")
    return usual | text | {key: document[key] for key in outer if document.get(key) is not None}


def _given(settings: _Json) -> _Json:
    return {key: value for key, value in settings.items() if value is not None}


def _optional(folder: Path, name: str) -> _Json:
    return read_json(folder / name, _Json) if (folder / name).exists() else {}


def _tensors_in(path: Path) -> Tensors:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header, but hides the offsets
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, incomplete or a Git LFS pointer ({error}). Download it again.") from error
    return {
        name: stored_tensor(path, Placed(each["dtype"], tuple(each["shape"]) or (1,), start + each["data_offsets"][0]))
        for name, each in header.items()
        if name != "__metadata__"
    }


def copy_tokenizer(folder: Path, out: Path) -> None:
    if not (folder / "tokenizer.json").is_file():
        raise UserError(f"{folder} has no tokenizer.json. Copy it there from the model's repository.")
    if isinstance(template := _optional(folder, "chat_template.json").get("chat_template"), str):
        (out / "chat_template.jinja").write_bytes(template.encode(errors="replace"))  # an image processor's
    for name in TOKENIZER_FILES:
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
