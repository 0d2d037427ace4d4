"""Turn a Hugging Face checkpoint into a GenAI model folder, without PyTorch and in bounded memory."""

import shutil
from pathlib import Path
from typing import Any

import onnx

from engine.base.files import read_json, write_json
from engine.events import Progress, Reporter
from engine.models.conversions import record_conversion
from engine.models.convert.architecture import Architecture, read_architecture
from engine.models.convert.checkpoint import Checkpoint
from engine.models.convert.decoder import DecoderBuilder
from engine.models.convert.graph import DATA_NAME, GraphWriter
from engine.models.folder import CONFIG_NAME
from engine.models.names import TOKENIZER_FILES, Precision
from engine.providers.table import provider_named

_BITS: dict[Precision, int | None] = {"fp32": None, "int8": 8, "int4": 4}


def convert(source: Path, out: Path, provider: str, precision: Precision, report: Reporter = lambda _: None) -> None:
    """Convert the checkpoint in `source` into a new GenAI folder `out`, laid out for `provider`.

    `out` must not exist, because rewriting weights that a worker has loaded kills that worker. On a GPU, the precision
    fp32 means fp16.
    """
    architecture = read_architecture(source / "config.json")
    checkpoint = Checkpoint(source)
    label = f"Converting for {provider_named(provider).title_in_a_sentence}"
    out.mkdir(parents=True)
    with (out / DATA_NAME).open("wb") as data_file:
        builder = DecoderBuilder(
            GraphWriter(data_file), checkpoint, architecture, provider_named(provider).layout, _BITS[precision]
        )
        model = builder.build(lambda done, total: report(Progress(label, done, total, task="convert")))
    onnx.save(model, out / "model.onnx")
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    write_json(out / CONFIG_NAME, _genai_config(source, architecture, provider))
    record_conversion(out)


def _genai_config(source: Path, architecture: Architecture, provider: str) -> dict[str, Any]:
    """Return the content of genai_config.json, with the checkpoint's own special tokens and sampling defaults."""
    settings: dict[str, Any] = {}
    for path in (source / "config.json", source / "generation_config.json"):
        if path.exists():
            settings |= {key: value for key, value in read_json(path, dict[str, Any]).items() if value is not None}
    end = settings.get("eos_token_id", 0)
    inputs = ["input_ids", "attention_mask", *([] if provider_named(provider).layout.fused else ["position_ids"])]
    decoder = {
        "filename": "model.onnx",
        "session_options": {
            "log_id": "onnxruntime-genai",
            "provider_options": provider_named(provider).converted_options(),
        },
        "head_size": architecture.head_size,
        "hidden_size": architecture.hidden_size,
        "num_attention_heads": architecture.num_attention_heads,
        "num_hidden_layers": architecture.num_hidden_layers,
        "num_key_value_heads": architecture.kv_heads,
        "inputs": {
            **{name: name for name in inputs},
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    return {
        "model": {
            "type": architecture.model_type,
            "vocab_size": architecture.vocab_size,
            "context_length": architecture.context_length,
            "bos_token_id": settings.get("bos_token_id", 0),
            "eos_token_id": end,
            "pad_token_id": architecture.vocab_size - 1,  # not the end token: old releases mask it out of prompts
            "decoder": decoder,
        },
        "search": {
            "max_length": architecture.context_length,
            "past_present_share_buffer": True,
            "do_sample": settings.get("do_sample", False),
            "temperature": settings.get("temperature", 1.0),
            "top_k": settings.get("top_k", 50),
            "top_p": settings.get("top_p", 1.0),
        },
    }
