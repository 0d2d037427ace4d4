"""The mixers that carry a state of a fixed size from one run to the next, in place of a KV cache.

They work in fp32. Padding leaves a state unchanged. Whatever reads a state comes before the node that writes its
successor, so a loop may keep both in one buffer.
"""

import numpy as np
from onnx import TensorProto, helper

from engine.models.convert.blocks.inputs import Inputs
from engine.models.convert.blocks.parts import Parts
from engine.models.convert.description import DeltaNet, ShortConvolution
from engine.models.names import CARRIED_IN, CARRIED_OUT, MICROSOFT
from engine.shared_types import LoopInput


def short_convolution(parts: Parts, inputs: Inputs, layer: int, mixer: ShortConvolution, x: str) -> str:
    name, module, width = f"/model/layers.{layer}/conv", f"model.layers.{layer}.conv", parts.width
    op = parts.graph.scope(name)
    x = parts.to_float32(f"{name}/CastIn", parts.linear(f"{name}/in_proj", x, {f"{module}.in_proj": 3 * width}, width))
    before, after, x = _split(parts, f"{name}/Split", x, [width] * 3)
    y = _convolve(parts, inputs, layer, f"{module}.conv", op("Mul", before, x), width, mixer.taps)
    y = parts.from_float32(f"{name}/CastOut", op("Mul", after, y))
    return parts.linear(f"{name}/out_proj", y, {f"{module}.out_proj": width}, width)


def delta_net(parts: Parts, inputs: Inputs, layer: int, mixer: DeltaNet, x: str) -> str:
    name, module = f"/model/layers.{layer}/linear_attn", f"model.layers.{layer}.linear_attn"
    op, heads = parts.graph.scope(name), mixer.value_heads
    keys_width, values_width = mixer.key_heads * mixer.key_size, heads * mixer.value_size

    def project(part: str, width: int) -> str:
        y = parts.linear(f"{name}/{part}", x, {f"{module}.{part}": width}, parts.width, exact=width == heads)
        return parts.to_float32(f"{name}/{part}/Cast", y)

    channels = 2 * keys_width + values_width
    mixed = _convolve(parts, inputs, layer, f"{module}.conv1d", project("in_proj_qkv", channels), channels, mixer.taps)
    qk, v = _split(parts, f"{name}/Split", parts.activate(name, mixed, "silu"), [2 * keys_width, values_width])
    unit_gain = parts.graph.constant("unit_gain", np.full(mixer.key_size, mixer.key_size**-0.5, np.float32))
    qk = parts.norm(f"{name}/qk_norm", op("Reshape", qk, [0, 0, -1, mixer.key_size]), unit_gain, 1e-6 / mixer.key_size)
    every = np.arange(heads, dtype=np.int32)
    key_head = every % mixer.key_heads if mixer.tiles_keys else every * mixer.key_heads // heads
    q, k = (op("Reshape", op("Gather", qk, key_head + at, axis=2), [0, 0, -1]) for at in (0, mixer.key_heads))

    step = op("Add", project("in_proj_a", heads), parts.vector(f"{module}.dt.bias", heads, np.float32))
    # This is softplus, which as one operator overflows on DirectML.
    step = op(
        "Add", op("Relu", step), op("Log", op("Add", op("Exp", op("Neg", op("Abs", step))), np.ones(1, np.float32)))
    )
    decay = op("Mul", op("Mul", step, parts.vector(f"{module}.decay_rate", heads, np.float32)), inputs.is_real)
    beta = op("Mul", op("Sigmoid", project("in_proj_b", heads)), inputs.is_real)
    past, present = _carry(parts, f"{layer}.delta", 1, heads, mixer.key_size, mixer.value_size)
    y = parts.graph.op(
        "LinearAttention",
        f"{name}/LinearAttention",
        [q, k, v, past, decay, beta],
        [f"{name}/output_0", present],
        domain=MICROSOFT,
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated_delta",
        scale=mixer.key_size**-0.5,
    )
    gain = parts.vector(f"{module}.norm.weight", mixer.value_size, np.float32)
    y = op("Reshape", parts.norm(f"{name}/norm", op("Reshape", y, [0, 0, heads, -1]), gain), [0, 0, -1])
    y = op("Mul", y, parts.activate(f"{name}/gate", project("in_proj_z", values_width), "silu"))
    y = parts.from_float32(f"{name}/CastOut", y)
    return parts.linear(f"{name}/out_proj", y, {f"{module}.out_proj": parts.width}, values_width)


def _convolve(parts: Parts, inputs: Inputs, layer: int, module: str, x: str, channels: int, taps: int) -> str:
    """Give each channel a weighted sum of its last `taps` values. Conv would take the CPU one product a channel."""
    op, weights = parts.graph.scope(f"/model/layers.{layer}/taps"), parts.take(f"{module}.weight", channels, taps)
    past, present = _carry(parts, f"{layer}.taps", 1, taps - 1, channels)
    joined, steps = op("Concat", past, x, axis=1), np.arange(taps, dtype=np.int32)
    op("Gather", joined, op("Add", LoopInput.ROWS, steps[1:]), axis=1, output=present)
    by_tap = parts.graph.weight(f"{module}.weight", np.float32, (taps, channels), lambda: weights.values().T)
    recent = op("Gather", joined, op("Add", inputs.offsets, steps), axis=1)
    y = op("ReduceSum", op("Mul", recent, by_tap), [2], keepdims=0)
    if f"{module}.bias" in parts.tensors:
        return op("Add", y, parts.vector(f"{module}.bias", channels, np.float32))
    return y


def _carry(parts: Parts, name: str, *shape: int) -> tuple[str, str]:
    """Declare a state, and return the names of its input and its output."""
    parts.graph.inputs.append(helper.make_tensor_value_info(CARRIED_IN + name, TensorProto.FLOAT, shape))
    parts.graph.outputs.append(helper.make_tensor_value_info(CARRIED_OUT + name, TensorProto.FLOAT, shape))
    return CARRIED_IN + name, CARRIED_OUT + name


def _split(parts: Parts, name: str, x: str, widths: list[int]) -> list[str]:
    outputs = [f"{name}/output_{index}" for index in range(len(widths))]
    parts.graph.op("Split", name, [x, parts.graph.integers(*widths)], outputs, axis=2)
    return outputs
