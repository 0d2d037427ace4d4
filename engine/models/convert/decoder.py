"""Build the graph of a Llama-style decoder, with the node names that the runtime's own builder uses."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from engine.models.convert.architecture import Architecture
from engine.models.convert.checkpoint import Checkpoint
from engine.models.convert.graph import GraphWriter, quantize
from engine.models.names import MICROSOFT
from engine.providers.layout import Layout

_TRANSPOSE_VALUES = 2**23


class DecoderBuilder:
    """Writes a checkpoint's layers as ONNX nodes, in one provider's layout.

    `bits` is the width of a quantised weight, or None to leave the weights unquantised. Most methods take and return
    the names of tensors in the graph.
    """

    def __init__(
        self, graph: GraphWriter, checkpoint: Checkpoint, architecture: Architecture, layout: Layout, bits: int | None
    ) -> None:
        self._graph, self._checkpoint, self._shape, self._bits = graph, checkpoint, architecture, bits
        self._layout = layout
        self._dtype: Any = np.float16 if layout.half else np.float32
        self._float = TensorProto.FLOAT16 if layout.half else TensorProto.FLOAT
        self._residual_dtype = self._dtype if layout.fused else np.float32

    def build(self, on_step: Callable[[int, int], None]) -> ModelProto:
        """Write the weights and return the graph. `on_step` is told how many steps are done, and of how many."""
        shape, steps = self._shape, self._shape.num_hidden_layers + 2
        on_step(0, steps)
        lengths = self._lengths()
        cos, sin = (table.astype(self._dtype) for table in shape.rotary_tables())
        rotary = [self._graph.constant("cos_cache", cos), self._graph.constant("sin_cache", sin)]
        residual, branch = self._embed(), None
        for layer in range(shape.num_hidden_layers):
            on_step(layer + 1, steps)
            x, residual = self._add_and_norm(f"model.layers.{layer}.input_layernorm", residual, branch)
            branch = self._attention(layer, x, lengths, rotary)
            x, residual = self._add_and_norm(f"model.layers.{layer}.post_attention_layernorm", residual, branch)
            branch = self._mlp(layer, x)
        on_step(steps - 1, steps)
        x, _ = self._add_and_norm("model.norm", residual, branch, keep_sum=False)
        head = {"model.embed_tokens" if shape.tie_word_embeddings else "lm_head": shape.vocab_size}
        # A 4-bit output layer costs much accuracy for little space.
        self._matmul("/lm_head", x, head, shape.hidden_size, self._bits and 8, output="logits")
        return self._graph.model(*self._interface())

    def _interface(self) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
        """Return the declarations of the graph's inputs and of its outputs."""

        def tensor(name: str, kind: int, *dimensions: int | str) -> ValueInfoProto:
            return helper.make_tensor_value_info(name, kind, ["batch_size", *dimensions])

        def caches(prefix: str, length: str) -> Iterator[ValueInfoProto]:
            for layer in range(self._shape.num_hidden_layers):
                for name in _cache_names(prefix, layer):
                    yield tensor(name, self._float, self._shape.kv_heads, length, self._shape.head_size)

        integer = TensorProto.INT32 if self._layout.capturable else TensorProto.INT64
        inputs = [
            tensor("input_ids", integer, "sequence_length"),
            tensor("attention_mask", integer, "total_sequence_length"),
            *([] if self._layout.fused else [tensor("position_ids", TensorProto.INT64, "sequence_length")]),
            *caches("past_key_values", "past_sequence_length"),
        ]
        logits = tensor("logits", self._float, "sequence_length", self._shape.vocab_size)
        return inputs, [logits, *caches("present", "total_sequence_length")]

    def _integers(self, *values: int) -> str:
        return self._graph.constant(f"int64{list(values)}", np.array(values, np.int64))

    def _lengths(self) -> list[str]:
        """Add the two lengths that GroupQueryAttention takes: each row's last used position, and the mask's width."""
        op, one = self._graph.op, self._integers(1)
        used = op("ReduceSum", "/mask/ReduceSum", ["attention_mask", one], keepdims=0)
        if self._layout.capturable:
            last = op("Sub", "/mask/last", [used, self._graph.constant("int32[1]", np.array([1], np.int32))])
            return [last, op("ReduceMax", "/mask/width", [used], keepdims=0)]
        last = op("Cast", "/mask/last", [op("Sub", "/mask/Sub", [used, one])], to=TensorProto.INT32)
        index = self._graph.constant("int64 1", np.array(1, np.int64))
        width = op("Gather", "/mask/Gather", [op("Shape", "/mask/Shape", ["attention_mask"]), index], axis=0)
        return [last, op("Cast", "/mask/width", [width], to=TensorProto.INT32)]

    def _embed(self) -> str:
        name, dtype = "model.embed_tokens.weight", np.float16 if self._bits else self._dtype
        self._checkpoint.require(name, self._shape.vocab_size, self._shape.hidden_size)
        table = self._graph.weight(name, (rows.astype(dtype) for rows in self._checkpoint.rows(name)))
        x = self._graph.op("Gather", "/model/embed_tokens/Gather", [table, "input_ids"])
        return x if dtype == self._residual_dtype else self._cast("/model/embed_tokens/Cast", x, TensorProto.FLOAT)

    def _attention(self, layer: int, x: str, lengths: list[str], rotary: list[str]) -> str:
        shape, op = self._shape, self._graph.op
        name, key = f"/model/layers.{layer}/attn", f"model.layers.{layer}.self_attn"
        heads = {"q": shape.num_attention_heads, "k": shape.kv_heads, "v": shape.kv_heads}
        widths = {part: count * shape.head_size for part, count in heads.items()}
        norms_heads = shape.model_type == "qwen3"
        if norms_heads or not self._layout.fused or (self._layout.fuses_4_bit_qkv and self._bits == 4):
            qkv = {
                part: self._linear(f"{name}/{part}_proj", x, {f"{key}.{part}_proj": width}, shape.hidden_size)
                for part, width in widths.items()
            }
            for part in "qk":
                if norms_heads:
                    qkv[part] = self._norm_heads(f"{key}.{part}_norm", qkv[part], widths[part])
                if not self._layout.fused:
                    operands = [qkv[part], "position_ids", *rotary]
                    qkv[part] = op("RotaryEmbedding", f"{name}/{part}_rotary", operands, domain=MICROSOFT)
            operands = list(qkv.values())
        else:
            modules = {f"{key}.{part}_proj": width for part, width in widths.items()}
            operands = [self._linear(f"{name}/qkv_proj", x, modules, shape.hidden_size), "", ""]
        x = op(
            "GroupQueryAttention",
            f"{name}/GroupQueryAttention",
            [*operands, *_cache_names("past_key_values", layer), *lengths, *(rotary if self._layout.fused else [])],
            [f"{name}/output_0", *_cache_names("present", layer)],
            domain=MICROSOFT,
            num_heads=shape.num_attention_heads,
            kv_num_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            do_rotary=int(self._layout.fused),
        )
        return self._linear(f"{name}/o_proj", x, {f"{key}.o_proj": shape.hidden_size}, widths["q"])

    def _mlp(self, layer: int, x: str) -> str:
        op, name, key = self._graph.op, f"/model/layers.{layer}/mlp", f"model.layers.{layer}.mlp"
        hidden, inner = self._shape.hidden_size, self._shape.intermediate_size
        gate, up = (self._linear(f"{name}/{part}", x, {f"{key}.{part}": inner}, hidden) for part in _MLP_INPUTS)
        gate = op("Mul", f"{name}/act_fn/Mul", [gate, op("Sigmoid", f"{name}/act_fn/Sigmoid", [gate])])
        x = op("Mul", f"{name}/Mul", [gate, up])
        return self._linear(f"{name}/down_proj", x, {f"{key}.down_proj": hidden}, inner)

    def _linear(self, name: str, x: str, modules: dict[str, int], inputs: int) -> str:
        """Add a linear layer, with its bias if the checkpoint has one.

        `modules` maps each of the checkpoint's modules to its output width. Several are packed side by side into one
        matrix.
        """
        y = self._matmul(name, x, modules, inputs, self._bits)
        if not any(f"{module}.bias" in self._checkpoint for module in modules):
            return y
        bias = np.concatenate([self._checkpoint.vector(f"{module}.bias", width) for module, width in modules.items()])
        bias_name = self._graph.constant(f"{_dotted(name)}.Add.bias", bias.astype(self._dtype))
        return self._graph.op("Add", f"{name}/Add", [y, bias_name])

    def _matmul(
        self, name: str, x: str, modules: dict[str, int], inputs: int, bits: int | None, output: str | None = None
    ) -> str:
        """Add a product with the modules' weights, which are quantised if `bits` is set and their rows split evenly."""
        tensors = [f"{module}.weight" for module in modules]
        for tensor, width in zip(tensors, modules.values(), strict=True):
            self._checkpoint.require(tensor, width, inputs)
        stem, outputs, width = f"{_dotted(name)}.MatMul.weight", [output] if output else [], sum(modules.values())
        block = bits and self._layout.block_size(bits, self._shape.hidden_size, inputs)
        if not bits or not block:
            weight = self._graph.weight(stem, self._transposed(tensors, inputs, width))
            return self._graph.op("MatMul", f"{name}/MatMul", [x, weight], outputs)
        scales: list[NDArray[Any]] = []

        def codes() -> Iterator[NDArray[np.uint8]]:
            for tensor in tensors:
                for rows in self._checkpoint.rows(tensor):
                    part, part_scales = quantize(rows, bits, block, self._dtype)
                    scales.append(part_scales)
                    yield part

        operands = [x, self._graph.weight(f"{stem}_Q{bits}", codes()), self._graph.weight(f"{stem}_scales", scales)]
        attributes: dict[str, Any] = {"K": inputs, "N": width, "bits": bits, "block_size": block}
        if self._layout.int8_arithmetic:
            attributes["accuracy_level"] = 4
        return self._graph.op("MatMulNBits", f"{name}/MatMul", operands, outputs, domain=MICROSOFT, **attributes)

    def _transposed(self, tensors: list[str], inputs: int, width: int) -> Iterator[NDArray[Any]]:
        """Yield the joined weights in slices, transposed from the checkpoint's outputs × inputs to MatMul's order."""
        step = max(1, _TRANSPOSE_VALUES // width)
        for start in range(0, inputs, step):
            parts = [self._checkpoint.columns(tensor, start, min(start + step, inputs)) for tensor in tensors]
            yield np.concatenate(parts).T.astype(self._dtype)

    def _add_and_norm(self, key: str, residual: str, branch: str | None, keep_sum: bool = True) -> tuple[str, str]:
        """Add a branch's output to the residual, and return the RMS-normalised sum and the sum itself.

        A layout without fused norms computes both in fp32, because the squares overflow fp16.
        """
        name, size = _slashed(key), self._shape.hidden_size
        if branch is None:
            return self._norm(key, residual, size), residual
        if not self._layout.fused:
            branch = self._cast(f"{name}/CastIn", branch, TensorProto.FLOAT)
            residual = self._graph.op("Add", f"{name}/Add", [residual, branch])
            return self._norm(key, residual, size), residual
        outputs = [f"{name}/output_0", *(["", "", f"{name}/sum"] if keep_sum else [])]
        operands = [residual, branch, self._gain(key, size)]
        epsilon = self._shape.rms_norm_eps
        self._graph.op("SkipSimplifiedLayerNormalization", name, operands, outputs, domain=MICROSOFT, epsilon=epsilon)
        return outputs[0], outputs[-1]

    def _norm_heads(self, key: str, x: str, width: int) -> str:
        """Add an RMS norm over each attention head separately, as Qwen3 has for its queries and keys."""
        name, size = _slashed(key), self._shape.head_size
        x = self._graph.op("Reshape", f"{name}/Split", [x, self._integers(0, 0, width // size, size)])
        if not self._layout.fused:
            x = self._cast(f"{name}/CastIn", x, TensorProto.FLOAT)
        return self._graph.op("Reshape", f"{name}/Join", [self._norm(key, x, size), self._integers(0, 0, width)])

    def _norm(self, key: str, x: str, size: int) -> str:
        """Add an RMS norm: one fused operator if the layout allows it, and otherwise plain operators in fp32."""
        op, name, gain, epsilon = self._graph.op, _slashed(key), self._gain(key, size), self._shape.rms_norm_eps
        if self._layout.fused:
            return op("SimplifiedLayerNormalization", name, [x, gain], epsilon=epsilon, axis=-1, stash_type=1)
        square = op("Mul", f"{name}/Square", [x, x])  # with Pow, the optimiser would fuse these nodes into a norm
        mean = op("ReduceMean", f"{name}/Mean", [square], axes=[-1])
        mean = op("Add", f"{name}/Epsilon", [mean, self._graph.constant("epsilon", np.array([epsilon], np.float32))])
        y = op("Div", f"{name}/Div", [x, op("Sqrt", f"{name}/Sqrt", [mean])])
        return self._cast(f"{name}/CastOut", op("Mul", f"{name}/Gain", [y, gain]), self._float)

    def _gain(self, key: str, size: int) -> str:
        gain = self._checkpoint.vector(f"{key}.weight", size)
        return self._graph.constant(f"{key}.weight", gain.astype(self._residual_dtype))

    def _cast(self, name: str, x: str, kind: int) -> str:
        return self._graph.op("Cast", name, [x], to=kind)


_MLP_INPUTS = ("gate_proj", "up_proj")


def _cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]


def _dotted(name: str) -> str:
    return name.strip("/").replace("/", ".")


def _slashed(key: str) -> str:
    return "/" + key.replace(".", "/")
