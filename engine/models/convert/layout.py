"""How a graph is laid out for each provider. docs/performance.md says what each choice was measured against."""

from dataclasses import dataclass

BLOCK_SIZE = 32  # of the weights that share a scale


@dataclass(frozen=True)
class Layout:
    half: bool  # fp16 activations
    fused: bool  # packed projections, fused norms, and rotation inside the attention
    int8_arithmetic: bool = False
    capturable: bool = False  # inputs in int32, and no node that reads a shape, which would put it on the CPU
    fuses_4_bit_qkv: bool = False  # the provider makes one kernel of the norm, q, k and v, if they come apart


LAYOUTS = {
    "cpu": Layout(half=False, fused=True, int8_arithmetic=True),
    # DirectML's attention ignores `do_rotary`, and its fused norms give garbage: microsoft/onnxruntime#29739.
    "dml": Layout(half=True, fused=False),
    "webgpu": Layout(half=True, fused=True, capturable=True, fuses_4_bit_qkv=True),
}
