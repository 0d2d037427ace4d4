"""Make the graphs that a provider's loop runs, and keep them in the cache for the worker."""

import io
import math
import zipfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from engine.base.errors import UserError, describe
from engine.models.folder import GenaiFolder
from engine.models.graph_cache import GraphCache
from engine.models.graph_facts import load_graph
from engine.models.hazards import require_runnable_from
from engine.models.loop import decoder as decoders
from engine.models.loop.compiled import compiled_graphs
from engine.models.loop.decoder import Decoder
from engine.models.loop.editing import dtype_of, set_all, sizes_of
from engine.models.loop.lifting import lift_weights
from engine.models.loop.plain_attention import image_graph, sees_whole_images
from engine.models.loop.plain_delta import spell_out_delta_rule
from engine.models.loop.queued import queued_graphs
from engine.models.loop.quick_prefill import quick_prefill_graphs
from engine.models.loop.refusal import UnsupportedGraphError
from engine.models.loop.state import take_state
from engine.models.lora import graft
from engine.models.lora.mounting import Mount
from engine.models.names import TOWER_NAME
from engine.providers.provider import Provider
from engine.shared_types import LONGEST_IN_MEMORY_CHUNK, Buffer, Loop, RotatedWeight, StoredTensor

_RANK_STEP = 16  # a GPU's buffers for an adapter have room to spare, so that most others fit without a reload


class LoopBuilder:
    """Builds Loops. It remembers the last one, so that the next message rewrites no graph."""

    def __init__(self, cache: Path) -> None:
        self._cache = GraphCache(cache)
        self._last: tuple[object, Loop | UnsupportedGraphError, int | None] | None = None

    def build(
        self, folder: GenaiFolder, mount: Mount, provider: Provider, context: int, *, quick_prefill: bool = False
    ) -> Loop:
        """Return the Loop for a model with its LoRA branches, or raise an UnsupportedGraphError that says why not."""
        rank = math.ceil(max(mount.highest_rank, 1) / _RANK_STEP) * _RANK_STEP
        key = folder.stamp, mount.graph, provider.name, context, rank, quick_prefill
        if self._last is None or self._last[0] != key or self._last[2] != _size_of(self._last[1]):
            try:
                made: Loop | UnsupportedGraphError = self._make(
                    folder, mount.graph, provider, context, rank, quick_prefill
                )
            except UnsupportedGraphError as error:
                made = error
            except (LookupError, ValueError) as error:
                made = UnsupportedGraphError(f"its graph is malformed ({type(error).__name__})")
            except OSError as error:
                reason = f"its graphs could not be saved ({describe(error)})"
                raise UnsupportedGraphError(reason, genai_can=not folder.is_direct_only) from error
            self._last = key, made, _size_of(made)
        if isinstance(self._last[1], UnsupportedGraphError):
            raise self._last[1]
        return self._last[1]

    def _make(
        self,
        folder: GenaiFolder,
        adapted: Path | None,
        provider: Provider,
        context: int,
        rank: int,
        quick_prefill: bool,
    ) -> Loop:
        if not folder.config.model.decoder.filename:
            raise UnsupportedGraphError("its decoder is a pipeline of several graphs")
        try:
            require_runnable_from(folder, weights_folder := graft.weights_folder(folder))
        except UserError as error:
            raise UnsupportedGraphError("its weights are linked from a folder that holds other files") from error
        model = load_graph(adapted) if adapted else graft.sharing_weights(folder)
        decoder = decoders.rewrite(model, folder, context)
        lora, stored, rotated = list[Buffer](), list[StoredTensor](), list[RotatedWeight]()
        graphs, has_image_graph = dict[str, onnx.ModelProto](), sees_whole_images(model.graph)
        match provider.decode_loop:
            case "in_memory":
                if not provider.runs_delta_rule:
                    spell_out_delta_rule(model.graph, LONGEST_IN_MEMORY_CHUNK)
                graphs, rotated = quick_prefill_graphs(model) if quick_prefill else ({}, [])
                graphs["model"] = model
                if has_image_graph:
                    graphs["image"] = image_graph(model, decoder, context)
            case "queued":
                lora = _fix_ranks(model, decoder, rank)
                if has_image_graph:
                    stored, graphs["image"] = lift_weights(model), image_graph(model, decoder, context)
                    take_state(graphs["image"].graph)
                graphs |= queued_graphs(model, decoder, context)
            case "compiled":
                lora, stored = _fix_ranks(model, decoder, rank), lift_weights(model)
                graphs = compiled_graphs(model, decoder, context)
        if folder.traits.images:
            graphs["tower"] = load_graph(folder.path / TOWER_NAME)
        return Loop(
            kind=provider.decode_loop,
            graphs=str(self._cache.keep(_archive(graphs), ".onnx.zip")),
            weights_folder=str(weights_folder),
            context=context,
            position_limit=folder.config.model.context_length,
            logits=Buffer("logits", decoder.logits_dtype, [1, 1, decoder.vocabulary]),
            caches={c.present: Buffer(c.past, c.dtype, [1, c.heads, 0, c.head_size]) for c in decoder.caches},
            lora=lora,
            weights=stored,
            rotated=rotated,
            carried=decoder.carried,
            fed=decoder.fed,
            host_table=decoder.host_table,
            has_experts=any(node.op_type.endswith("MoE") for node in model.graph.node),
        )


def _fix_ranks(model: onnx.ModelProto, decoder: Decoder, rank: int) -> list[Buffer]:
    """Give the LoRA inputs one rank and no defaults, as a captured graph needs the same buffers for every run."""
    graph, names = model.graph, {value.name for value in decoder.lora_inputs}
    defaults = [tensor for tensor in graph.initializer if tensor.name in names]
    if any(not tensor.external_data and numpy_helper.to_array(tensor).any() for tensor in defaults):
        raise UnsupportedGraphError("its LoRA inputs hold an adapter by default")
    set_all(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in names])
    inputs = [value for value in graph.input if value.name in names]
    for dimension in (dimension for value in inputs for dimension in value.type.tensor_type.shape.dim):
        dimension.dim_value = dimension.dim_value or rank
    return [Buffer(value.name, dtype_of(value), sizes_of(value)) for value in inputs]


def _archive(graphs: dict[str, onnx.ModelProto]) -> bytes:
    """Return a zip file of the graphs by their names. The same graphs always give the same bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, model in graphs.items():
            archive.writestr(zipfile.ZipInfo(name), model.SerializeToString(deterministic=True))
    return content.getvalue()


def _size_of(made: Loop | UnsupportedGraphError) -> int | None:
    return file.stat().st_size if isinstance(made, Loop) and (file := Path(made.graphs)).exists() else None
