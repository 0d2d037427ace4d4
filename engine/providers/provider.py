"""What the rest of the engine needs to know about an execution provider.

Each provider is a subclass in a module of its own, and a line in engine.providers.table. Other code reads these facts
and never compares a provider's name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from engine.case import DeviceInUse
from engine.providers.devices import Device
from engine.providers.layout import Layout
from engine.shared_types import Binding, LoopKind

LastLogitsUse = Literal["never", "in chat", "always"]


@dataclass(frozen=True)
class Listing:
    """A provider's devices at one moment."""

    devices: list[Device]
    is_current: Callable[[], bool] = lambda: True  # quick, and wakes no GPU
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Sighting:
    """What a worker saw once it had loaded a model, from which the device in use is worked out."""

    device_type: str  # as GenAI reports it
    luid: int | None  # on Windows, of the GPU that the runtime was seen to use
    pid: int


class Provider:
    """The defaults describe a GPU provider of which nothing is known, such as one that a stranger's report names."""

    name = ""  # in Cases, in Outcomes and as the folder of a conversion
    title = ""  # for the user
    genai_device_type = ""  # how GenAI reports it
    is_gpu = True
    is_plugin = False  # only the app's own release of the runtime has the plug-in
    uses_direct3d = False

    # The models that it runs.
    layout = Layout(half=True, fused=False)
    variant_words: tuple[str, ...] = ()  # found in the folder names of ready-made models for it, best first
    runs_cpu_graphs = False  # so a model made for the CPU will do
    runs_fused_attention = True  # attention that takes q, k and v packed, and rotates them itself
    highest_matmul_rank: int | None = None
    obeys_windows = True  # GroupQueryAttention's sliding window
    runs_experts = True
    runs_delta_rule = False  # as the one operator LinearAttention
    takes_empty_tensors = False
    maps_weights = False  # weights that a run never reads then take no memory

    # How the backend `direct` runs on it.
    decode_loop: LoopKind = "in_memory"

    # How GenAI generates on it.
    prefill_chunk_tokens: int | None = None  # None if it has to read a prompt in one go
    can_rewind = False  # so the KV cache can be kept from one reply to the next
    needs_shared_buffer = False  # one buffer for the past and the present KV cache
    last_logits_graph: LastLogitsUse = "never"  # when it gets the graph that engine.models.last_token makes
    generator_leak = 0  # how much each of GenAI's generators leaks, where DirectML's is 1
    small_generators_leak = False  # even those of a few tokens, which check that an adapter works

    @property
    def title_in_a_sentence(self) -> str:
        return self.title

    @property
    def value_bytes(self) -> int:
        """The size of one activation in our conversions for this provider."""
        return 2 if self.layout.half else 4

    def list_devices(self, earlier: list[Device]) -> Listing:
        """List this provider's devices on this computer. Raises OSError if the system cannot say.

        `earlier` holds the devices of the providers that come before this one in the table.
        """
        return Listing([])

    def binding(self, device: Device) -> Binding:
        """Return how a worker selects `device`."""
        raise NotImplementedError

    def converted_options(self) -> list[dict[str, Any]]:
        """Return the `provider_options` that our conversions have in their genai_config.json."""
        return [{self.name: {}}]

    def session_options(self, model_threads: int | None, *, has_fp16_defaults: bool) -> dict[str, Any]:
        """Return the ONNX Runtime session options that a model needs here.

        `model_threads` is the model's own setting. `has_fp16_defaults` says that its graph has fp16 inputs with default
        values, as it does when LoRA adapters can be switched.
        """
        return {}

    def identify(self, chosen: Device, sighting: Sighting, devices: list[Device]) -> DeviceInUse:
        """Work out which of this provider's `devices` the worker uses, and give the evidence."""
        raise NotImplementedError

    def budget_bytes(self, device: Device, worker_pid: int | None) -> int | None:
        """Return how much memory a model could use on `device` now, counting what our worker would give back.

        This can wake a sleeping GPU, so ask only about the chosen one, and only when the user acts.
        """
        return None

    def memory_in_use(self, device: Device, worker_pid: int) -> tuple[int, int] | None:
        """Return a worker's video memory and its budget, where the system knows them and the worker does not."""
        return None

    def describe(self, device: Device) -> list[str]:
        """Return the details of a GPU for the table of versions, after its name, kind and key."""
        return []


def unconfirmed(device: Device, why: str = "The model did not get as far as loading.") -> DeviceInUse:
    """Name a device that was asked for, and say why there is no evidence that it was used."""
    return DeviceInUse(device.id, device.name, device.provider, f"No evidence. {why}")
