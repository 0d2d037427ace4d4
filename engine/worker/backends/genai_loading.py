"""Open a model in any release of GenAI, with a substitute for its configuration or its graph where one is given."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from engine.shared_types import Binding
from engine.worker import protocol
from engine.worker.plugins import plugin_path

_UNKNOWN_KEY = re.compile(r'JSON Error: ([\w:]*):? Unknown value "(.*)" at line')
_GRAPH_NAME = "adapted.onnx"
_NEEDS_WEIGHTS_FOLDER = ("0.13.", "0.14.")  # older releases refuse the option, and with newer ones it breaks the load
_DROPS_PLUGIN_OPTIONS = "0.13."  # but a session's settings still reach the plug-in


def open_model(og: Any, request: protocol.Load) -> Any:
    if not hasattr(getattr(og, "Config", None), "overlay"):
        return _open_from_files(og, request)
    config = og.Config(request.folder) if request.config is None else _parse(og, request.config)
    config.overlay(json.dumps(request.overlay))
    config.clear_providers()  # this alone means the CPU: 0.13 refuses "cpu" as a name
    _append_provider(og, config, request.binding)
    if request.graph:
        graph = Path(request.graph).read_bytes()  # the runtime keeps only a pointer to it, until the model is loaded
        decoder: dict[str, Any] = {"filename": _GRAPH_NAME}
        if og.__version__.startswith(_NEEDS_WEIGHTS_FOLDER):
            # Without it, ONNX Runtime 1.24 fails in any optimiser that reads a weight: "model_path must not be empty".
            decoder["session_options"] = {"session.model_external_initializers_file_folder_path": request.folder}
        config.overlay(json.dumps({"model": {"decoder": decoder}}, ensure_ascii=False))
        config.add_model_data(_GRAPH_NAME, graph)
    with contextlib.chdir(request.folder):
        return og.Model(config)


def unknown_keys(og: Any, config: dict[str, Any]) -> list[list[str]]:
    """Return the keys that GenAI refuses. It names one at a time. Any other fault is left for the load to report."""
    unknown: list[list[str]] = []
    while True:
        try:
            _parse(og, config)
        except Exception as error:
            match = _UNKNOWN_KEY.search(str(error))
            if match and protocol.remove_key(config, path := [*filter(None, match[1].split(":")), match[2]]):
                unknown.append(path)
                continue
        return unknown


def _append_provider(og: Any, config: Any, binding: Binding) -> None:
    if binding.genai_name is None:
        return
    if binding.plugin:
        og.register_execution_provider_library(binding.genai_name, plugin_path(binding))
    config.append_provider(binding.genai_name)
    for name, value in binding.genai_options.items():
        config.set_provider_option(binding.genai_name, name, value)
    if binding.plugin and og.__version__.startswith(_DROPS_PLUGIN_OPTIONS):
        settings = {f"ep.{binding.ort_name.lower()}.{name}": value for name, value in binding.genai_options.items()}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": settings}}}))
        config.set_provider_option(binding.genai_name, "enableGraphCapture", "0")  # with which it cannot rewind
    if binding.hardware_id is not None:
        config.set_decoder_provider_options_hardware_device_id(binding.genai_name, binding.hardware_id)


def _open_from_files(og: Any, request: protocol.Load) -> Any:
    """Open a model before 0.9.0, which cannot change a configuration in memory, through a temporary folder."""
    folder = Path(request.folder).resolve()
    config = _merged(request.config or json.loads((folder / "genai_config.json").read_bytes()), request.overlay)
    decoder = config["model"]["decoder"]
    name, options = request.binding.genai_name, request.binding.genai_options
    decoder["session_options"]["provider_options"] = [{name.lower(): options}] if name else []
    # The graph's name is appended to the config's folder, so it must be relative, which needs the same drive.
    near = None if Path(tempfile.gettempdir()).resolve().drive == folder.drive else folder.parent
    with tempfile.TemporaryDirectory(prefix=".dmlchat-", dir=near, ignore_cleanup_errors=True) as scratch:
        stage = Path(scratch).resolve()
        if request.graph:
            _link(folder, stage / "model", request.graph)
            decoder["filename"] = f"model/{_GRAPH_NAME}"
        else:
            decoder["filename"] = os.path.relpath(folder / decoder["filename"], stage)
        (stage / "genai_config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        return og.Model(str(stage))


def _link(folder: Path, links: Path, graph: str) -> None:
    """Fill a new folder with the graph and links to the model's files, as the weights must lie beside the graph."""
    links.mkdir()
    shutil.copyfile(graph, links / _GRAPH_NAME)
    try:
        for file in folder.iterdir():
            (links / file.name).symlink_to(file)
    except OSError as error:
        raise NotImplementedError(
            "Before 0.9.0, the runtime takes an adapter only through symbolic links. Switch on Windows' Developer "
            "Mode, or use a later release."
        ) from error


def _merged(config: Any, overlay: Any) -> Any:
    if not isinstance(config, dict) or not isinstance(overlay, dict):
        return overlay
    return config | {key: _merged(config.get(key), value) for key, value in overlay.items()}


def _parse(og: Any, config: dict[str, Any]) -> Any:
    """Have GenAI parse a configuration. It resolves the relative path only later, when it loads the model."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("genai_config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        return og.Config(".") if hasattr(og, "Config") else og.Model(".")
