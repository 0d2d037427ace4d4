"""A device is a GPU or the CPU, together with the execution provider that runs models on it."""

from typing import Literal

import msgspec

Kind = Literal["discrete", "integrated", "software", "cpu"]
ALTERNATIVE = "webgpu:"  # begins the id and the key of a Windows GPU that is used through WebGPU
CPU = "cpu"  # the CPU's id, its key, and the name of its provider


class Device(msgspec.Struct, frozen=True):
    id: str  # "cpu", "gpu:N" or on Windows "webgpu:N", as commands take it
    name: str
    provider: str
    kind: Kind
    key: str  # stays the same after a reboot, unlike the LUID, and after another GPU is added, unlike the id
    memory_bytes: int
    shared_memory_bytes: int = 0
    driver: str | None = None
    luid: str | None = None  # the number by which Windows knows the GPU until the next reboot
    pci_address: str | None = None
    has_fp16: bool = True
    usable: bool = True  # False for a GPU that the system lists and its provider refuses

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def is_alternative(self) -> bool:
        """Whether it is a second way to use a GPU that is listed already. "auto" never means such a device."""
        return self.id.startswith(ALTERNATIVE)

    @property
    def label(self) -> str:
        """Its name in a list of devices."""
        return f"{self.name} (WebGPU)" if self.is_alternative else self.name

    @property
    def layout(self) -> str:
        """The name of the provider whose conversion of a model this device runs."""
        return self.provider if self.has_fp16 else CPU

    @property
    def luid_value(self) -> int | None:
        return int(self.luid.replace("_0x", ""), 16) if self.luid else None


def gpu_key(model: str, earlier: list[Device]) -> str:
    """Return the key of a GPU from its PCI ids. GPUs of the same model are told apart by their order."""
    return f"{model}:{sum(gpu.key.startswith(f'{model}:') for gpu in earlier)}"
