"""The WebGPU provider, a plug-in of ONNX Runtime that uses a GPU on Linux and macOS.

On Windows it is a second way to use each of DirectML's GPUs.
"""

import sys
from typing import Any

from msgspec.structs import replace

from engine.base.units import format_bytes
from engine.case import DeviceInUse
from engine.providers import gpu_memory, usage
from engine.providers.devices import ALTERNATIVE, Device, gpu_key
from engine.providers.directml import dxgi_budget_bytes
from engine.providers.layout import Layout
from engine.providers.provider import Listing, Provider, Sighting, unconfirmed
from engine.providers.webgpu_listing import is_hidden, list_gpus
from engine.shared_types import Binding

# From 32 tokens on, the plug-in 0.4.0 takes an attention kernel that gives wrong results on Mesa's lavapipe.
_LONGEST_SOFTWARE_CHUNK_TOKENS = 31
# A conversion for the CPU may keep its embeddings in fp16, so the CPU looks them up. That rules out graph capture.
_WITHOUT_FP16 = {"forceCpuNodeNames": "/model/embed_tokens/Gather\n/model/embed_tokens/Cast", "enableGraphCapture": "0"}


class WebGpu(Provider):
    name = "webgpu"
    title = "WebGPU"
    genai_device_type = "WebGPU"
    is_plugin = True

    # With 8-bit experts, the plug-in 0.4.0 gives wrong results for a chunk of tokens.
    layout = Layout(half=True, fused=True, capturable=True, fuses_4_bit_qkv=True, expert_bits=4)
    variant_words = ("webgpu", "acc-level-4", "cpu")
    runs_cpu_graphs = True
    runs_delta_rule = True
    obeys_windows = False  # not in a captured graph

    decode_loop = "queued"

    prefill_chunk_tokens = 512
    can_rewind = True
    last_logits_graph = "always"
    generator_leak = 3  # each leaks its whole KV cache

    def list_devices(self, earlier: list[Device]) -> Listing:
        if is_hidden():
            return Listing([])
        if sys.platform == "win32":
            # DXGI does not say whether a GPU has fp16. Its first run shows that: see DeviceList.do_without_fp16.
            return Listing([self._second_way(gpu) for gpu in earlier if gpu.usable])
        gpus: list[Device] = []
        for found in list_gpus():
            gpus.append(
                Device(
                    id=f"gpu:{len(gpus)}",
                    name=found.name,
                    provider=self.name,
                    kind=found.kind,
                    key=gpu_key(f"pci:{found.vendor_id:04x}:{found.device_id:04x}", gpus),
                    memory_bytes=found.memory_bytes,
                    driver=found.driver,
                    pci_address=found.pci_address,
                    has_fp16=found.has_fp16,
                )
            )
        return Listing(gpus)

    def _second_way(self, gpu: Device) -> Device:
        return replace(gpu, id=f"web{gpu.id}", key=ALTERNATIVE + gpu.key, provider=self.name)

    def binding(self, device: Device) -> Binding:
        ids, environment = gpu_memory.pci_ids(device), {}
        if ids:  # the plug-in takes whichever GPU Vulkan ranks first, so Vulkan's loader and Mesa hide the others
            environment = {
                "VK_LOADER_DEVICE_ID_FILTER": hex(ids[1]),
                "MESA_VK_DEVICE_SELECT": "{:x}:{:x}!".format(*ids),
            }
        options = {"powerPreference": "low-power" if device.kind == "integrated" else "high-performance"}
        return Binding(
            genai_name="webgpu",
            genai_options=options if device.has_fp16 else options | _WITHOUT_FP16,
            ort_name="WebGpuExecutionProvider",
            plugin="onnxruntime_ep_webgpu",
            hardware_id=ids[1] if ids else None,
            environment=environment,
            luid=device.luid_value,
            longest_chunk_tokens=_LONGEST_SOFTWARE_CHUNK_TOKENS if device.kind == "software" else None,
        )

    def converted_options(self) -> list[dict[str, Any]]:
        return [{self.name: {"enableGraphCapture": "1"}}]

    def identify(self, chosen: Device, sighting: Sighting, devices: list[Device]) -> DeviceInUse:
        """The plug-in does not name its GPU, so the system is asked where the worker's memory is."""
        if seen := next(
            (gpu for gpu in devices if sighting.luid is not None and gpu.luid_value == sighting.luid), None
        ):
            evidence = f"Windows shows that the model's memory is on the GPU with LUID {seen.luid}."
            return DeviceInUse(seen.id, seen.name, self.name, evidence, verified=True, luid=seen.luid)
        if devices == [chosen] and chosen.pci_address is None:
            evidence = "The runtime reports WebGPU, and the system offers it no other device."
            return DeviceInUse(chosen.id, chosen.name, self.name, evidence, verified=True)
        held = {gpu: gpu_memory.held_bytes(gpu, sighting.pid) for gpu in (chosen, *devices)}
        gpu = max(held, key=held.__getitem__)
        if not held[gpu]:
            return unconfirmed(chosen, "The runtime reports WebGPU, but no driver says where the model's memory is.")
        evidence = (
            f"The driver shows that the model holds {format_bytes(held[gpu])} on the GPU at PCI {gpu.pci_address}."
        )
        return DeviceInUse(gpu.id, gpu.name, self.name, evidence, verified=True)

    def budget_bytes(self, device: Device, worker_pid: int | None) -> int | None:
        if device.luid:
            return dxgi_budget_bytes(device, worker_pid)
        if device.kind == "discrete":
            return gpu_memory.budget_bytes(device, worker_pid)
        return usage.available_ram_bytes(worker_pid)

    def memory_in_use(self, device: Device, worker_pid: int) -> tuple[int, int] | None:
        is_in_ram = device.kind == "software"
        used = usage.memory_bytes(worker_pid) if is_in_ram else gpu_memory.held_bytes(device, worker_pid)
        return (used, self.budget_bytes(device, worker_pid) or 0) if used else None

    def describe(self, device: Device) -> list[str]:
        driver, precision = f"driver {device.driver or 'not stated'}", "fp16" if device.has_fp16 else "no fp16"
        return [driver, format_bytes(device.memory_bytes), self.title, precision]
