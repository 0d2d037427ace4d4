"""The CPU provider, which every computer has."""

import functools
import platform
import re
import sys
from pathlib import Path
from typing import Any

import psutil

from engine.case import DeviceInUse
from engine.providers import usage
from engine.providers.devices import CPU, Device
from engine.providers.layout import Layout
from engine.providers.provider import Listing, Provider, Sighting
from engine.shared_types import Binding

if sys.platform == "win32":
    import winreg

# An fp16 graph whose inputs have defaults crashes this optimiser, as of ONNX Runtime 1.24.
WITHOUT_FP16_FUSION = {"optimization.disable_specified_optimizers": "FuseFp16InitializerToFp32NodeTransformer"}


class Cpu(Provider):
    name = CPU
    title = "CPU"
    genai_device_type = "CPU"
    is_gpu = False

    layout = Layout(half=False, fused=True, int8_arithmetic=True)
    variant_words = ("acc-level-4", "cpu")
    runs_cpu_graphs = True
    runs_delta_rule = sys.platform != "win32"  # the runtime that comes with DirectML is older than that operator
    takes_empty_tensors = True
    maps_weights = True

    prefill_chunk_tokens: int | None = 128
    can_rewind = True
    last_logits_graph = "in chat"

    @property
    def title_in_a_sentence(self) -> str:
        return "the CPU"

    def list_devices(self, earlier: list[Device]) -> Listing:
        return Listing([Device(CPU, cpu_name(), self.name, "cpu", CPU, psutil.virtual_memory().total)])

    def binding(self, device: Device) -> Binding:
        return Binding()

    def converted_options(self) -> list[dict[str, Any]]:
        return []

    def session_options(self, model_threads: int | None, *, has_fp16_defaults: bool) -> dict[str, Any]:
        threads = usage.inference_threads() if model_threads is None else model_threads
        # Old releases refuse the second option, so it is set only where it is needed.
        return {"intra_op_num_threads": threads, **(WITHOUT_FP16_FUSION if has_fp16_defaults else {})}

    def identify(self, chosen: Device, sighting: Sighting, devices: list[Device]) -> DeviceInUse:
        evidence = f"The runtime reports its device type as {sighting.device_type}."
        return DeviceInUse(devices[0].id, devices[0].name, self.name, evidence, verified=True)

    def budget_bytes(self, device: Device, worker_pid: int | None) -> int | None:
        return usage.available_ram_bytes(worker_pid)


@functools.cache
def cpu_name() -> str:
    """Return the processor's name as its maker gives it."""
    name = ""
    try:
        if sys.platform == "win32":
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
        elif match := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    except OSError:
        pass  # macOS has no /proc; the architecture's name will do
    return " ".join(name.split()) or f"{platform.machine()} processor"
