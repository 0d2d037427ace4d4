"""Run any ONNX graph with ONNX Runtime alone, for the lab. Tensors come and go as files."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from engine.worker import protocol, webgpu
from engine.worker.channel import Channel
from engine.worker.protocol import Entered

_PROVIDERS = {"cpu": "CPUExecutionProvider", "dml": "DmlExecutionProvider", "webgpu": "WebGpuExecutionProvider"}


def run_graph(channel: Channel, request: protocol.RunGraph) -> protocol.GraphRan:
    channel.send(Entered(request.id, "import"))
    import numpy as np
    import onnxruntime as ort

    channel.send(Entered(request.id, "load"))
    with contextlib.chdir(request.folder):
        session = _open(ort, request)
    channel.send(Entered(request.id, "prefill"))
    with np.load(request.feeds) as stored:
        feeds = {name: stored[f"arr_{index}"] for index, name in enumerate(request.inputs)}
    results = zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True)
    tensors = {name: value for name, value in results if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"}
    np.savez(request.results, *tensors.values())
    return protocol.GraphRan(request.id, list(tensors))


def _open(ort: Any, request: protocol.RunGraph) -> Any:
    options, provider = ort.SessionOptions(), _PROVIDERS[request.provider]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, request.optimization)
    options.log_severity_level = 3
    options.enable_mem_pattern = request.provider != "dml"
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", request.folder)
    chosen: Any = [(provider, {"device_id": request.gpu_index} if request.provider == "dml" else {})]
    if request.provider == "webgpu":
        options.add_provider_for_devices([_webgpu_device(ort, request.pci_ids)], {})
        chosen = None
    session = ort.InferenceSession(Path(request.graph).read_bytes(), options, chosen, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"This ONNX Runtime has no {provider}, and would have used the CPU instead.")
    session.disable_fallback()
    return session


def _webgpu_device(ort: Any, pci_ids: list[int] | None) -> Any:
    _register(ort, webgpu.plugin_path(pci_ids))
    for offered in ort.get_ep_devices():
        if offered.ep_name == _PROVIDERS["webgpu"] and (not pci_ids or offered.device.device_id == pci_ids[1]):
            return offered
    raise RuntimeError("The WebGPU plug-in does not offer this GPU.")


@functools.cache
def _register(ort: Any, path: str) -> None:
    """A second time would be an error."""
    ort.register_execution_provider_library("webgpu", path)
