"""Runs inside a watched Python program, as its `sitecustomize`, and notes what the program asks of the runtime.

It needs only the standard library of Python 3.9, and must never change what the program does. It notes no prompt and no
tensor's values. Each process writes into the folder that DMLCHAT_WATCH names, which engine.programs.notes reads:

PID.json    its state, rewritten at each change, so that it is there after a crash
PID.log     a JSON line for each error, and each message of a debug layer
PID.stack   faulthandler's Python stack
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import platform
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Facts = dict[str, Any]
_MOST_NOTES = 2000


class Watch:
    def __init__(self, settings: Facts) -> None:
        self._settings, self._state, self._lock = settings, Facts(), threading.Lock()
        self._devices: dict[str, Any] = {}  # a DeviceWatch for each of the runtime's DLLs
        self._notes = 0
        self._hookers = {"onnxruntime": self._hook_onnxruntime, "onnxruntime_genai": self._hook_genai}

    def start(self) -> None:
        self._stack = self._file("stack").open("w")
        faulthandler.enable(self._stack)
        self.note(python=f"{platform.python_version()} ({sysconfig.get_platform()})", path=sys.path[:])
        sys.meta_path.insert(0, self)
        show = sys.excepthook

        def on_exception(kind: Any, error: Any, trace: Any) -> None:
            self.note(traceback=traceback.format_exception(kind, error, trace)[-100:])
            show(kind, error, trace)

        sys.excepthook = on_exception

    def note(self, **facts: Any) -> None:
        with contextlib.suppress(Exception), self._lock:
            if (state := self._state | facts) != self._state:
                self._state = state
                self._file("json").write_text(json.dumps(state, default=str), encoding="ascii")

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        """As an import hook, have the runtime's packages wrapped once they are imported."""
        if name not in self._hookers:
            return None
        hook = self._hookers.pop(name)
        spec: Any = importlib.util.find_spec(name)
        self._hookers[name] = hook  # a program may look for a package before it imports it
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                self._wrapped(execute, "import", lambda _: {"path": sys.path[:], "uses_runtime": True})(module)
                with contextlib.suppress(Exception):
                    hook(module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

    def _hook_onnxruntime(self, ort: Any) -> None:
        def loading(
            session: Any, path_or_bytes: Any = None, sess_options: Any = None, providers: Any = None, *_: Any, **__: Any
        ) -> Facts:
            names = [each if isinstance(each, str) else each[0] for each in providers or []]
            if "DmlExecutionProvider" in names or (
                not names and "DmlExecutionProvider" in ort.get_available_providers()
            ):
                self._watch_direct3d("onnxruntime_pybind11_state.pyd")
            model = _path(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else None
            level = str(getattr(sess_options, "graph_optimization_level", "")).rpartition(".")[2]
            session.dmlchat_facts = {"api": "onnxruntime", "model": model, "providers": names, "level": level}
            return {**session.dmlchat_facts, "shapes": {}}

        def running(session: Any, output_names: Any = None, input_feed: Any = None, *_: Any, **__: Any) -> Facts:
            shapes = {
                name: list(value.shape)
                for name, value in (input_feed or {}).items()
                if type(getattr(value, "shape", None)) is tuple
            }
            return {**session.dmlchat_facts, "shapes": shapes}

        self._wrap(ort.InferenceSession, "__init__", "load", loading)
        for name in "run", "run_with_iobinding", "run_with_ort_values":
            self._wrap(ort.InferenceSession, name, "run", running if name == "run" else lambda s, *_, **__: running(s))

    def _hook_genai(self, og: Any) -> None:
        def loading(_: Any, source: Any = None) -> Facts:
            if any(variant in getattr(og, "__id__", "") for variant in ("directml", "winml")):
                self._watch_direct3d("onnxruntime-genai.dll")
            return {"api": "genai", **({"model": _path(source)} if isinstance(source, str) else {})}

        if hasattr(og, "Config"):
            self._wrap(
                og.Config, "__init__", "load", lambda _, path: {"api": "genai", "model": _path(path), "providers": []}
            )
            self._wrap(og.Config, "append_provider", "load", lambda _, name: {"providers": [name]})
        self._wrap(og.Model, "__init__", "load", loading)
        self._wrap(getattr(og, "Adapters", None), "load", "adapter")
        self._wrap(og.GeneratorParams, "set_search_options", "generator", lambda _, **search: {"search": search})
        self._wrap(og.Generator, "__init__", "generator", lambda _, model, params: {"providers": [model.device_type]})
        self._wrap(
            og.Generator, "append_tokens", "prefill", lambda _, ids: {"tokens": int(getattr(ids, "size", len(ids)))}
        )
        self._wrap(og.Generator, "compute_logits", "decode")
        self._wrap(og.Generator, "generate_next_token", "decode")

    def _wrap(self, owner: Any, name: str, stage: str, describe: Callable[..., Facts] = lambda *_: {}) -> None:
        if hasattr(owner, name):
            setattr(owner, name, self._wrapped(getattr(owner, name), stage, describe))

    def _wrapped(self, function: Any, stage: str, describe: Callable[..., Facts]) -> Any:
        @functools.wraps(function)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            facts, before = Facts(), self._state.get("stage", "idle")
            with contextlib.suppress(Exception):
                facts = describe(*arguments, **keywords)
            self.note(**facts, stage=stage)
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                self.note(failed={key: value for key, value in self._state.items() if key != "failed"})
                self._log("runtime", "error", _message(error))
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                raise
            finally:
                self.note(stage=before if before == "import" else "idle")
                with contextlib.suppress(Exception):
                    self._poll_direct3d()

        return watched

    def _watch_direct3d(self, library: str) -> None:
        if sys.platform == "win32" and library not in self._devices:

            def on_layers(came_on: dict[str, bool]) -> None:
                self.note(layers=self._state.get("layers", {}) | came_on, luid=self._devices[library].luid)

            wanted = on_layers if self._settings["layers"] else None
            watch = _import_ours(self._settings["engine"], "engine.windows.directml").DeviceWatch
            self._devices[library] = watch(library, wanted, self._settings["spare_layer"])

    def _poll_direct3d(self) -> None:
        for device in self._devices.values():
            for message in device.take_messages():
                self._log(*message)
            if device.luid is not None:
                self.note(luid=device.luid)
            if (reason := device.removed_reason()) and "removed" not in self._state:
                self.note(removed=reason)
                for text in device.read_dred():
                    self._log("dred", "error", text)

    def _log(self, source: str, severity: str, text: str) -> None:
        self._notes += 1
        if self._notes <= _MOST_NOTES:
            with contextlib.suppress(OSError), self._file("log").open("a", encoding="ascii") as file:
                file.write(json.dumps([source, severity, text[:8000]]) + "\n")

    def _file(self, suffix: str) -> Path:
        return Path(self._settings["folder"], f"{os.getpid()}.{suffix}")


def _path(path: Any) -> str:
    return str(Path(path).absolute())


def _message(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError) and sys.platform == "win32":  # the real error is inside
        return error.object.decode("mbcs", "replace")
    return f"{type(error).__name__}: {error}"


def _import_ours(folder: str, name: str) -> Any:
    """Import a module of DML Chat, and leave no trace of that, since the program may have its own `engine`."""

    def take_out() -> dict[str, Any]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] == "engine"}

    theirs = take_out()
    try:
        spec: Any = importlib.util.spec_from_file_location("engine", Path(folder, "__init__.py"))
        sys.modules["engine"] = importlib.util.module_from_spec(spec)
        return importlib.import_module(name)
    finally:
        take_out()
        sys.modules.update(theirs)


def _start() -> None:
    here, me = Path(__file__).parent, sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module("sitecustomize")  # the environment's own, which this one hid
    finally:
        sys.modules.setdefault("sitecustomize", me)
        with contextlib.suppress(Exception):
            Watch(json.loads(os.environ["DMLCHAT_WATCH"])).start()


if __name__ == "sitecustomize":
    _start()
