"""How a graph is laid out for each provider. docs/performance.md says what each choice was measured against."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    half: bool  # fp16 activations
    fused: bool  # packed projections, fused norms, and rotation inside the attention
    block_sizes: dict[int, tuple[int, ...]]  # by bits: the first that divides a matrix's inputs is used
    int8_arithmetic: bool = False
    shapeless: bool = False  # no node reads a shape, which would put it on the CPU and rule graph capture out


LAYOUTS = {
    "cpu": Layout(half=False, fused=True, block_sizes={4: (32,), 8: (64, 32)}, int8_arithmetic=True),
    # DirectML's attention ignores `do_rotary`, and its fused norms give garbage: microsoft/onnxruntime#29739.
    "dml": Layout(half=True, fused=False, block_sizes={4: (32,), 8: (32,)}),
    "webgpu": Layout(half=True, fused=True, block_sizes={4: (32,), 8: (32,)}, shapeless=True),
}
