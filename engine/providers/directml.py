"""The DirectML provider, which runs on any DirectX 12 GPU under Windows."""

import ctypes
import sys

from engine.base.units import format_bytes
from engine.case import DeviceInUse
from engine.providers import usage
from engine.providers.devices import Device, Kind, gpu_key
from engine.providers.layout import Layout
from engine.providers.provider import Listing, Provider, Sighting, unconfirmed
from engine.shared_types import Binding

if sys.platform == "win32":
    from engine.windows import dxgi

HIGHEST_MATMUL_RANK = 4
_DISCRETE_FROM_BYTES = 2**30  # used only where Windows does not say; integrated GPUs reserve 128 to 512 MB


class DirectML(Provider):
    name = "dml"
    title = "DirectML"
    genai_device_type = "DirectML"
    uses_direct3d = True

    # Its attention ignores `do_rotary`, and its fused norms give garbage: microsoft/onnxruntime#29739.
    layout = Layout(half=True, fused=False)
    variant_words = ("directml", "dml", "gpu")  # a "gpu" build is for DirectML and CUDA alike
    runs_fused_attention = False
    obeys_windows = False  # it ignores them without an error
    runs_experts = False
    highest_matmul_rank = HIGHEST_MATMUL_RANK

    decode_loop = "compiled"

    prefill_chunk_tokens = None  # GenAI refuses a second chunk
    can_rewind = False  # a rewound generator gives wrong tokens, without an error
    needs_shared_buffer = True  # for graph capture, which is always on
    generator_leak = 1  # each keeps its captured graph until the process ends
    small_generators_leak = True

    def list_devices(self, earlier: list[Device]) -> Listing:
        listing = Listing([])
        if sys.platform == "win32":
            factory, gpus = dxgi.Factory(), list[Device]()
            for index, found in enumerate(factory.adapters()):
                model = f"pci:{found.vendor_id:04x}:{found.device_id:04x}:{found.subsystem_id:08x}"
                gpus.append(
                    Device(
                        id=f"gpu:{index}",
                        name=found.name,
                        provider=self.name,
                        kind=classify(found.software, found.integrated, found.dedicated_bytes),
                        key=gpu_key(model, gpus),
                        memory_bytes=found.dedicated_bytes,
                        shared_memory_bytes=found.shared_bytes,
                        driver=found.driver,
                        luid=format_luid(found.luid),
                        usable=not found.software,
                    )
                )
            listing = Listing(gpus, factory.is_current, factory.close)
        return listing

    def binding(self, device: Device) -> Binding:
        luid = device.luid_value or 0
        return Binding(
            # In capitals: GenAI 0.13 takes options for "dml" without complaint, ignores them, and uses the first GPU.
            genai_name="DML",
            # GenAI parses the two halves as signed numbers.
            genai_options={"luid": ":".join(str(ctypes.c_int32(half).value) for half in (luid >> 32, luid))},
            ort_name="DmlExecutionProvider",
            allows_memory_pattern=False,
            uses_direct3d=True,
            luid=luid,
        )

    def identify(self, chosen: Device, sighting: Sighting, devices: list[Device]) -> DeviceInUse:
        if sighting.luid is None:
            return unconfirmed(chosen, "The runtime reports DirectML, but its Direct3D device could not be seen.")
        luid = format_luid(sighting.luid)
        evidence = f"DirectML was given the Direct3D 12 device with LUID {luid}."
        gpu_id, name = next(((gpu.id, gpu.name) for gpu in devices if gpu.luid == luid), ("unknown", "an unlisted GPU"))
        return DeviceInUse(gpu_id, name, self.name, evidence, verified=True, luid=luid)

    def budget_bytes(self, device: Device, worker_pid: int | None) -> int | None:
        return dxgi_budget_bytes(device, worker_pid)

    def describe(self, device: Device) -> list[str]:
        memory = f"{format_bytes(device.memory_bytes)} dedicated, {format_bytes(device.shared_memory_bytes)} shared"
        return [f"LUID {device.luid}", f"driver {device.driver}", memory]


def dxgi_budget_bytes(device: Device, worker_pid: int | None) -> int | None:
    """Return Windows' budget for a new process on a GPU. It counts our own worker against us, so that is added back."""
    budget, is_shared = None, device.kind == "integrated"
    if sys.platform == "win32" and device.luid_value is not None:
        budget = dxgi.budget(device.luid_value, with_shared=is_shared)
    held = usage.reported_video_bytes.get((worker_pid or 0, device.luid_value), 0)
    return budget and min(budget + held, max(budget, device.memory_bytes + device.shared_memory_bytes * is_shared))


def format_luid(luid: int) -> str:
    """Write a LUID as Task Manager's performance counters do, with the high half first."""
    return f"0x{luid >> 32:08X}_0x{luid & 0xFFFFFFFF:08X}"


def classify(software: bool, integrated: bool | None, dedicated_bytes: int) -> Kind:
    """Say what kind a GPU is. Where Windows does not say whether it is integrated, its memory decides."""
    if software:
        return "software"
    if integrated is None:
        integrated = dedicated_bytes < _DISCRETE_FROM_BYTES
    return "integrated" if integrated else "discrete"
