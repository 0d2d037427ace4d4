"""Configure the runtime and open a model, with a stand-in for its config or its graph where one is given."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from engine.worker import protocol, webgpu

_UNKNOWN_KEY = re.compile(r'JSON Error: ([\w:]*):? Unknown value "(.*)" at line')
_GRAPH_NAME = "adapted.onnx"
_NEEDS_WEIGHTS_FOLDER = ("0.13.", "0.14.")  # older releases refuse the option, and with newer ones it breaks the load


def open_model(og: Any, request: protocol.Load) -> Any:
    if not hasattr(getattr(og, "Config", None), "overlay"):
        return _open_from_files(og, request)
    config = og.Config(request.folder) if request.config is None else _parse(og, request.config)
    config.overlay(json.dumps(request.overlay))
    config.clear_providers()  # this alone means the CPU: 0.13 refuses "cpu" as a name
    if request.luid is not None:
        # In capitals: 0.13 takes options for "dml" without complaint, ignores them, and uses the first GPU.
        config.append_provider("DML")
        config.set_provider_option("DML", "luid", _spelled(request.luid))
    if request.provider == "webgpu":
        _choose_webgpu(og, config, request)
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
    """The runtime names one at a time. Any other fault is left for the load to report."""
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


def _choose_webgpu(og: Any, config: Any, request: protocol.Load) -> None:
    og.register_execution_provider_library("webgpu", webgpu.plugin_path(request.pci_ids))
    config.append_provider("webgpu")
    for name, value in request.provider_options.items():
        config.set_provider_option("webgpu", name, value)
    if request.pci_ids:
        config.set_decoder_provider_options_hardware_device_id("webgpu", request.pci_ids[1])


def _open_from_files(og: Any, request: protocol.Load) -> Any:
    """Before 0.9.0 a config cannot be changed in memory, so a changed one is written to a folder of its own."""
    folder = Path(request.folder).resolve()
    config = _merged(request.config or json.loads((folder / "genai_config.json").read_bytes()), request.overlay)
    decoder = config["model"]["decoder"]
    on_gpu = [] if request.luid is None else [{"dml": {"luid": _spelled(request.luid)}}]
    decoder["session_options"]["provider_options"] = on_gpu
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


def _spelled(luid: int) -> str:
    """The halves are parsed as signed numbers."""
    return ":".join(str(ctypes.c_int32(half).value) for half in (luid >> 32, luid))


def _parse(og: Any, config: dict[str, Any]) -> Any:
    """The runtime parses the file at once, but resolves its relative path only when it loads the model."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("genai_config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        return og.Config(".") if hasattr(og, "Config") else og.Model(".")
