"""Put a decoder's graph together from its description: the embeddings, the layers on their residual, and the logits."""

import numpy as np
from onnx import helper

from engine.models.convert.blocks import embedding, mlp, recurrent
from engine.models.convert.blocks.attention import AttentionBlocks
from engine.models.convert.blocks.inputs import Inputs
from engine.models.convert.blocks.parts import Parts, slashed
from engine.models.convert.description import Attention, DeltaNet, Experts, Layer
from engine.models.convert.graph import GraphWriter
from engine.models.convert.sources.source import Source
from engine.models.convert.tensor import MismatchError
from engine.models.names import MICROSOFT, Precision
from engine.providers.layout import Layout


def build_decoder(source: Source, layout: Layout, precision: Precision | None, positions: int) -> GraphWriter:
    """Return the graph of a model that can encode `positions`, or raise a MismatchError."""
    decoder, graph = source.decoder, GraphWriter("model.onnx")
    wide = not source.is_ordinary
    parts = Parts(graph, source.tensors, layout, precision, width=decoder.width, epsilon=decoder.epsilon, wide=wide)
    _DecoderBuilder(parts, source, positions).build()
    # A tensor that is left over means a variant of the family, which would answer wrongly without it.
    unused = next((name for name in parts.tensors if source.is_gguf or _is_of_a_layer(name)), None)
    if unused and not source.keeps_first_layout:
        raise MismatchError(f"it has the tensor {unused}, which {source.family.title} has no use for")
    return graph


def _is_of_a_layer(name: str) -> bool:
    return name.startswith("model.layers.") and not name.endswith("inv_freq")  # old checkpoints hold rotary tables


class _DecoderBuilder:
    def __init__(self, parts: Parts, source: Source, positions: int) -> None:
        self._parts, self._source, self._decoder = parts, source, source.decoder
        self._inputs = Inputs(parts, for_genai=source.is_ordinary)
        shape = self._inputs.batch, "sequence_length", self._decoder.vocabulary
        parts.graph.outputs.append(helper.make_tensor_value_info("logits", parts.kind, shape))
        self._attentions = AttentionBlocks(parts, self._inputs, self._decoder.attentions, positions)
        self._residual = ""
        self._branch: str | None = None  # which has yet to be added to the residual
        self._is_widened = False  # that branch has the residual's type already

    def build(self) -> None:
        parts, decoder, source = self._parts, self._decoder, self._source
        keeps_fp16 = source.keeps_first_layout and source.is_ordinary
        ends = embedding.Embedding(parts, self._inputs, decoder, keeps_fp16=keeps_fp16)
        self._residual = ends.embed(takes_images=source.vision is not None)
        per_layer = decoder.per_layer_width and embedding.per_layer_inputs(parts, self._inputs, decoder, self._residual)
        for index, layer in enumerate(decoder.layers):
            stem = f"model.layers.{index}"
            mixed = self._mix(index, layer, self._add_and_norm(f"{stem}.input_layernorm"))
            self._end_branch(f"{stem}.mixer_result_norm", mixed, has_norm=layer.norms_branches)
            x = self._add_and_norm(f"{stem}.post_attention_layernorm")
            if isinstance(layer.mlp, Experts):
                x = mlp.experts(parts, index, layer.mlp, x)
            else:
                x = mlp.gated_mlp(parts, index, layer.mlp, x)
            self._end_branch(f"{stem}.mlp_result_norm", x, has_norm=layer.norms_branches)
            if per_layer:
                self._add_per_layer_input(index, per_layer)
            if layer.is_scaled:
                factor = parts.vector(f"{stem}.layer_scalar", 1, parts.norm_dtype)
                self._residual = parts.graph.op("Mul", f"{slashed(stem)}/Scale", [self._add(slashed(stem)), factor])
        if decoder.logit_scale != 1:
            gain = parts.take("model.norm.weight", decoder.width)
            parts.tensors["model.norm.weight"] = gain.changed(lambda values: values * decoder.logit_scale)
        ends.logits(self._add_and_norm("model.norm", keep_sum=False))

    def _mix(self, index: int, layer: Layer, x: str) -> str:
        if isinstance(layer.mixer, Attention):
            return self._attentions.build(index, layer.mixer, x)
        if isinstance(layer.mixer, DeltaNet):
            return recurrent.delta_net(self._parts, self._inputs, index, layer.mixer, x)
        return recurrent.short_convolution(self._parts, self._inputs, index, layer.mixer, x)

    def _add_per_layer_input(self, index: int, per_layer: str) -> None:
        parts, stem, size = self._parts, f"model.layers.{index}", self._decoder.per_layer_width
        op = parts.graph.scope(name := f"{slashed(stem)}/per_layer")
        x = parts.narrowed(f"{name}/Cast", self._add(name))
        gate = parts.linear(f"{name}/gate", x, {f"{stem}.per_layer_input_gate": size}, parts.width)
        x = op("Mul", parts.activate(name, gate, "gelu"), op("Gather", per_layer, np.array(index, np.int32), axis=2))
        x = parts.linear(f"{name}/projection", x, {f"{stem}.per_layer_projection": parts.width}, size)
        self._end_branch(f"{stem}.post_per_layer_input_norm", x, has_norm=True)

    def _end_branch(self, norm: str, x: str, *, has_norm: bool) -> None:
        parts, name = self._parts, slashed(norm)
        self._branch, self._is_widened = x, has_norm
        if has_norm:  # its gains are large, so its result would overflow fp16
            self._branch = parts.norm(name, parts.widened(f"{name}/CastIn", x), parts.gain(norm, parts.width))
        dtype = parts.norm_dtype if has_norm else parts.dtype
        self._branch = parts.scaled(f"{name}/Scale", self._branch, self._decoder.branch_scale, dtype)

    def _take_branch(self, name: str) -> str:
        branch, self._branch = self._branch, None
        assert branch
        return branch if self._is_widened else self._parts.widened(f"{name}/CastIn", branch)

    def _add(self, name: str) -> str:
        """Add the latest branch to the residual, and return that."""
        self._residual = self._parts.graph.op("Add", f"{name}/Add", [self._residual, self._take_branch(name)])
        return self._residual

    def _add_and_norm(self, module: str, *, keep_sum: bool = True) -> str:
        """Add any waiting branch to the residual, and return the RMS norm of that."""
        parts, name = self._parts, slashed(module)
        if self._branch and parts.layout.fused:
            outputs = [f"{name}/output_0", *(["", "", f"{name}/sum"] if keep_sum else [])]
            operands = [self._residual, self._take_branch(name), parts.gain(module, parts.width)]
            kind = "SkipSimplifiedLayerNormalization"
            x = parts.graph.op(kind, name, operands, outputs, domain=MICROSOFT, epsilon=parts.epsilon)
            self._residual = outputs[-1]
        else:
            x = parts.norm(name, self._add(name) if self._branch else self._residual, parts.gain(module, parts.width))
        return parts.narrowed(f"{name}/CastOut", x)
