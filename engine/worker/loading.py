"""Configure the runtime and open a model, with a stand-in for its config or its graph where one is given."""

import contextlib
import ctypes
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from engine import protocol

_UNKNOWN_KEY = re.compile(r'JSON Error: ([\w:]*):? Unknown value "(.*)" at line')
_GRAPH_NAME = "adapted.onnx"


def open_model(og: Any, request: protocol.Load) -> Any:
    config = og.Config(request.folder) if request.config is None else _parse(og, request.config)
    config.overlay(json.dumps(request.overlay))
    config.clear_providers()  # this alone means the CPU: 0.13 refuses "cpu" as a name
    if request.luid is not None:
        # In capitals: 0.13 takes options for "dml" without complaint, ignores them, and uses the first GPU.
        high, low = (ctypes.c_int32(half).value for half in (request.luid >> 32, request.luid))
        config.append_provider("DML")
        config.set_provider_option("DML", "luid", f"{high}:{low}")  # parsed as signed numbers
    if request.graph:
        graph = Path(request.graph).read_bytes()  # the runtime keeps only a pointer to it, until the model is loaded
        config.overlay(json.dumps({"model": {"decoder": {"filename": _GRAPH_NAME}}}))
        config.add_model_data(_GRAPH_NAME, graph)
    with contextlib.chdir(request.folder):
        return og.Model(config)


def unknown_keys(og: Any, config: dict[str, Any]) -> list[list[str]]:
    """The runtime names one at a time. Any other fault is left for the load to report."""
    unknown: list[list[str]] = []
    while True:
        try:
            _parse(og, config)
        except RuntimeError as error:
            match = _UNKNOWN_KEY.search(str(error))
            if match and protocol.remove_key(config, path := [*filter(None, match[1].split(":")), match[2]]):
                unknown.append(path)
                continue
        return unknown


def _parse(og: Any, config: dict[str, Any]) -> Any:
    """The runtime parses the file at once, but resolves its relative path only when it loads the model."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("genai_config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
        return og.Config(".")
