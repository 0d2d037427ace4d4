"""Turn a Hugging Face checkpoint or a GGUF file into a model folder, without PyTorch and in bounded memory.

`sources` reads the files, `families` describes the model, and `blocks` builds its graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.base.errors import UserError
from engine.base.files import require_space, write_json
from engine.base.progress import Progress, Reporter
from engine.models import memory
from engine.models.conversions import record_conversion
from engine.models.convert.blocks.decoder import build_decoder
from engine.models.convert.blocks.encoder import build_encoder
from engine.models.convert.blocks.tower import build_tower
from engine.models.convert.config import UnsupportedFeatureError
from engine.models.convert.description import Decoder
from engine.models.convert.graph import GraphWriter
from engine.models.convert.sources.checkpoint import copy_tokenizer, open_checkpoint
from engine.models.convert.sources.encoder import Encoder, open_encoder
from engine.models.convert.sources.gguf import open_gguf
from engine.models.convert.sources.source import Source, explained
from engine.models.folder import CONFIG_NAME
from engine.models.gguf.files import gguf_at
from engine.models.graph_facts import cache_width, idle_bytes
from engine.models.names import DIRECT_ONLY_TYPE, TOWER_NAME, Precision
from engine.models.traits import Encoding, Traits, write_traits
from engine.providers.provider import Provider
from engine.providers.table import provider_named

LONGEST_CONTEXT = 131072  # the rotary tables have a row for each position
_PROGRESS_STEPS = 100


@dataclass(frozen=True)
class Conversion:
    """A model's graphs for one provider, with all checks passed and no weight read yet."""

    source: Source
    provider: Provider
    context_length: int
    graphs: list[GraphWriter]

    @property
    def size_bytes(self) -> int:
        return sum(graph.size_bytes for graph in self.graphs)

    def estimate(self, context: int) -> memory.Estimate:
        """Estimate the memory that the model will need, as the check does once it is converted."""
        graph, first, is_direct_only = self.graphs[0], self.source.decoder.attentions[0], not self.source.is_ordinary
        sizes = first.heads, first.kv_heads, first.head_size, self.source.decoder.vocabulary
        shape = memory.Shape(len(self.source.decoder.layers), *sizes, cache_width(graph.inputs), is_direct_only)
        weights_bytes = graph.size_bytes - idle_bytes(graph.initializers.values()) * is_direct_only
        return memory.estimate(weights_bytes, shape, min(context, self.context_length), self.provider.name)


def open_source(path: Path) -> Source:
    """Open a checkpoint's folder, a GGUF file, or a folder that holds one GGUF model."""
    return open_gguf(file) if (file := gguf_at(path)) else open_checkpoint(path)


def require_experts(decoder: Decoder, name: str, provider: str) -> None:
    """Raise a UserError if the model has experts, and the provider no operator for them."""
    if decoder.has_experts and not provider_named(provider).runs_experts:
        raise UserError(
            f"{name} is a mixture of experts, which {provider_named(provider).title} cannot run. "
            "Choose the CPU (--device cpu), the same GPU through WebGPU (--device webgpu:N), or a dense model."
        )


def plan_conversion(source: Source, provider_name: str, precision: Precision | None) -> Conversion:
    """Plan a model's graphs for a provider, or raise a UserError if it cannot be converted for that one."""
    provider, decoder = provider_named(provider_name), source.decoder
    require_experts(decoder, source.name, provider_name)
    length = decoder.context_length if source.keeps_first_layout else min(decoder.context_length, LONGEST_CONTEXT)
    with explained(source.name, is_gguf=source.is_gguf):
        if not decoder.attentions:
            raise UnsupportedFeatureError("none of its layers has attention")
        graphs = [build_decoder(source, provider.layout, precision, length)]
        graphs += [build_tower(source.vision, provider.layout, precision, decoder.width)] if source.vision else []
    return Conversion(source, provider, length, graphs)


def convert(
    path: Path, out: Path, provider: str, precision: Precision | None, report: Reporter = lambda _: None
) -> None:
    """Convert the model at `path` into a new folder `out`, laid out for `provider`.

    `out` must not exist, because rewriting weights that a worker has loaded kills that worker. On a GPU, the precision
    fp32 means fp16. Without a precision, the weights stay as the file has them. An embedding model is always
    in fp32.
    """
    if encoder := open_encoder(path):
        _convert_encoder(encoder, path, out, provider_named(provider), report)
        return
    conversion = plan_conversion(source := open_source(path), provider, precision)
    end_tokens = _write(conversion.graphs, source.write_tokenizer, source.name, out, conversion.provider, report)
    config = _genai_config(conversion, end_tokens)
    write_json(out / CONFIG_NAME, config)
    is_cut = config["model"]["context_length"] < conversion.context_length
    traits = Traits(
        sampling=source.sampling,
        images=source.vision.images if source.vision else None,
        is_embedder=source.is_embedder,
        direct_context_length=conversion.context_length if is_cut else None,
    )
    write_traits(out, traits)
    record_conversion(out)


def _convert_encoder(encoder: Encoder, path: Path, out: Path, provider: Provider, report: Reporter) -> None:
    """Write an embedding model's folder like any other, so that the library can check, move and repair it."""
    with explained(path, is_gguf=False):
        graph, config = build_encoder(encoder), encoder.config
    _write([graph], lambda out: copy_tokenizer(path, out), str(path), out, provider, report)
    decoder = {"filename": graph.name, "num_attention_heads": config.num_attention_heads}
    model = {"type": DIRECT_ONLY_TYPE, "vocab_size": config.vocab_size, "context_length": config.context_length}
    write_json(
        out / CONFIG_NAME, {"model": model | {"decoder": decoder}, "search": {"past_present_share_buffer": True}}
    )
    write_traits(out, Traits(is_embedder=True, encoding=Encoding(encoder.pooling, config.hidden_size)))
    record_conversion(out)


def _write(
    graphs: list[GraphWriter],
    write_tokenizer: Callable[[Path], Any],
    name: str,
    out: Path,
    provider: Provider,
    report: Reporter,
) -> Any:
    """Write the tokenizer and the graphs into a new folder, and return what `write_tokenizer` returned."""
    size_bytes, done_bytes, told = sum(graph.size_bytes for graph in graphs), 0, -1

    def on_progress(more_bytes: int) -> None:
        nonlocal done_bytes, told
        done_bytes += more_bytes
        if (step := done_bytes * _PROGRESS_STEPS // size_bytes) > told:
            label = f"Converting for {provider.title_in_a_sentence}"
            report(Progress(label, told := step, _PROGRESS_STEPS, task="convert"))

    on_progress(0)
    out.mkdir(parents=True)
    require_space(out, size_bytes, f"The conversion of {name}")
    end_tokens = write_tokenizer(out)
    for graph in graphs:
        graph.write(out, on_progress)
    return end_tokens


def _genai_config(conversion: Conversion, end_tokens: Any) -> dict[str, Any]:
    """Return the content of genai_config.json. A model that GenAI cannot run has a type that it refuses.

    Where a provider ignores a sliding window, GenAI's context ends before the window would begin to matter.
    """
    source, provider, length = conversion.source, conversion.provider, conversion.context_length
    attentions = source.decoder.attentions
    if source.is_ordinary and not provider.obeys_windows:
        length = min(length, *(attention.window or length for attention in attentions))
    inputs = ["input_ids", "attention_mask", *([] if provider.layout.fused else ["position_ids"])]
    decoder = {
        "filename": "model.onnx",
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": provider.converted_options()},
        "head_size": attentions[0].head_size,
        "hidden_size": source.decoder.width,
        "num_attention_heads": attentions[0].heads,
        "num_hidden_layers": len(source.decoder.layers),
        "num_key_value_heads": attentions[0].kv_heads,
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
            "type": source.family.genai_type if source.is_ordinary else DIRECT_ONLY_TYPE,
            "vocab_size": source.decoder.vocabulary,
            "context_length": length,
            "bos_token_id": source.start_token,
            "eos_token_id": end_tokens,
            "pad_token_id": source.decoder.vocabulary - 1,  # not the end token: old releases mask it out of prompts
            "decoder": decoder,
            **({"vision": {"filename": TOWER_NAME}} if source.vision else {}),
        },
        "search": {"max_length": length, "past_present_share_buffer": True, **source.search},
    }
