"""The types that the app and its worker process both use.

The worker imports this module beside any release of the runtime, so it needs only the standard library.
"""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["start", "import", "load", "adapter", "generator", "prefill", "decode", "idle"]
Severity = Literal["verbose", "info", "warning", "error"]
FinishReason = Literal["end", "max_tokens", "context", "stop_string", "stopped"]


@dataclass(frozen=True)
class Binding:
    """How the worker points the runtime at one device. The defaults mean the CPU.

    A device's provider fills this in, so the worker needs to know no provider by name.
    """

    genai_name: str | None = None  # the provider's name in GenAI's configuration
    genai_options: dict[str, str] = field(default_factory=dict)
    ort_name: str = "CPUExecutionProvider"  # the provider's name in plain ONNX Runtime
    ort_options: dict[str, int] = field(default_factory=dict)
    allows_memory_pattern: bool = True  # whether ONNX Runtime may plan its allocations ahead
    plugin: str | None = None  # the Python package that holds the provider, if the runtime does not
    hardware_id: int | None = None  # the PCI device id by which a plug-in's GPU is chosen
    environment: dict[str, str] = field(default_factory=dict)  # variables to set before the plug-in loads
    uses_direct3d: bool = False  # whether there is a Direct3D device to watch, with its debug layers
    longest_chunk_tokens: int | None = None  # the longest prefill chunk that the device computes correctly

    @property
    def is_gpu(self) -> bool:
        return self.genai_name is not None
