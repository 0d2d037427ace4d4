"""Run any ONNX graph with plain ONNX Runtime, for the lab. The tensors come and go as files."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from engine.shared_types import Binding
from engine.worker import protocol
from engine.worker.channel import Channel
from engine.worker.plugins import plugin_path

_registered_plugins: set[str] = set()  # registering one twice is an error


def run_graph(channel: Channel, request: protocol.RunGraph) -> protocol.GraphRan:
    channel.send(protocol.Entered(request.id, "load"))
    with contextlib.chdir(request.folder):
        session = _open(request)
    channel.send(protocol.Entered(request.id, "prefill"))
    with np.load(request.feeds) as stored:
        feeds = {name: stored[f"arr_{index}"] for index, name in enumerate(request.inputs)}
    results = zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True)
    tensors = {name: value for name, value in results if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"}
    np.savez(request.results, *tensors.values())
    return protocol.GraphRan(request.id, list(tensors))


def _open(request: protocol.RunGraph) -> Any:
    options, binding = ort.SessionOptions(), request.binding
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, request.optimization)
    options.log_severity_level = 3
    options.enable_mem_pattern = binding.allows_memory_pattern
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", request.folder)
    chosen: Any = [(binding.ort_name, binding.ort_options)]
    if binding.plugin:
        options.add_provider_for_devices([_plugin_device(binding)], {})
        chosen = None
    session = ort.InferenceSession(Path(request.graph).read_bytes(), options, chosen, enable_fallback=False)
    if binding.ort_name not in session.get_providers():
        raise RuntimeError(f"This ONNX Runtime has no {binding.ort_name}, and would have used the CPU instead.")
    session.disable_fallback()
    return session


def _plugin_device(binding: Binding) -> Any:
    if binding.ort_name not in _registered_plugins:
        ort.register_execution_provider_library(binding.genai_name, plugin_path(binding))
        _registered_plugins.add(binding.ort_name)
    for offered in ort.get_ep_devices():
        if offered.ep_name == binding.ort_name and binding.hardware_id in (None, offered.device.device_id):
            return offered
    raise RuntimeError(f"The plug-in {binding.ort_name} does not offer this GPU.")
