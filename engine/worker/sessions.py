"""Open a graph with plain ONNX Runtime on one device, for the backend `direct` and for the lab."""

import contextlib
import sys
from typing import Any

import onnxruntime as ort

from engine.shared_types import Binding
from engine.worker.plugins import plugin_path

RUNTIME = f"onnxruntime {ort.__version__}"
NATIVE_LIBRARY = "onnxruntime_pybind11_state.pyd"  # on Windows, the module that creates the DirectML device
_registered_plugins: set[str] = set()  # registering one twice is an error


def open_session(
    graph: bytes,
    folder: str,
    binding: Binding,
    settings: dict[str, Any],
    plugin_options: dict[str, str] | None = None,
    tensors: dict[str, Any] | None = None,
) -> Any:
    """Return a session that runs on the binding's device or not at all.

    `folder` holds the graph's external weights. `settings` are session options, named as in genai_config.json.
    `tensors` are the values of external weights that are in no file.
    """
    options = ort.SessionOptions()
    options.log_severity_level, options.enable_mem_pattern = 3, binding.allows_memory_pattern
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    for name, value in settings.items():
        if "." in name:
            options.add_session_config_entry(name, value)
        else:
            is_level = name == "graph_optimization_level"
            setattr(options, name, getattr(ort.GraphOptimizationLevel, value) if is_level else value)
    supplied = [ort.OrtValue.ortvalue_from_numpy(tensor) for tensor in (tensors or {}).values()]
    if tensors:
        options.add_external_initializers(list(tensors), supplied)
    chosen: Any = None
    if binding.plugin:
        options.add_provider_for_devices([_plugin_device(binding)], plugin_options or {})
    else:
        chosen = [(binding.ort_name, _provider_options(binding))]
    with contextlib.chdir(folder):
        session = ort.InferenceSession(graph, options, chosen, enable_fallback=False)
    if binding.ort_name not in session.get_providers():
        raise RuntimeError(f"This ONNX Runtime has no {binding.ort_name}, and would have used the CPU instead.")
    session.disable_fallback()
    return session


def _provider_options(binding: Binding) -> dict[str, int]:
    if sys.platform == "win32" and binding.luid is not None:
        from engine.windows import dxgi  # only a worker on a GPU loads it

        # The worker looks this up itself, because Windows can give each program another order.
        if (index := dxgi.plain_index(binding.luid)) is None:
            raise RuntimeError("The chosen GPU is no longer there. Its driver may have been updated or reset.")
        return {"device_id": index}
    return {}


def _plugin_device(binding: Binding) -> Any:
    if binding.ort_name not in _registered_plugins:
        ort.register_execution_provider_library(binding.genai_name, plugin_path(binding))
        _registered_plugins.add(binding.ort_name)
    for offered in ort.get_ep_devices():
        if offered.ep_name == binding.ort_name and binding.hardware_id in (None, offered.device.device_id):
            return offered
    raise RuntimeError(f"The plug-in {binding.ort_name} does not offer this GPU.")
