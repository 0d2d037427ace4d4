"""The worker's main loop, which answers the app's requests one at a time until the app closes the channel.

Native code is imported only inside a request, after the stage "import" has been sent. The channel has to exist before
it, and an import that fails or crashes is then reported like any other failure.
"""

import ctypes
import locale
import os
import signal
import sys
import traceback
from typing import TYPE_CHECKING

from engine.worker import machine, protocol
from engine.worker.backends import open_backend
from engine.worker.backends.interface import Backend
from engine.worker.channel import Channel
from engine.worker.device_monitor import DeviceMonitor

if sys.platform == "win32":
    from engine.windows.processes import isolate_this_process

if TYPE_CHECKING:
    from engine.worker.encoder import LoadedEncoder
    from engine.worker.loaded_model import LoadedModel

_PR_SET_PDEATHSIG = 1


def serve(parent_pid: int) -> None:
    channel = Channel()
    _prepare_process(parent_pid)
    channel.send(protocol.Hello(protocol.PROTOCOL_VERSION, os.getpid()))
    _Dispatcher(channel).run()


class _Dispatcher:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._monitor = channel, DeviceMonitor(channel)
        self._model: LoadedModel | None = None
        self._encoder: LoadedEncoder | None = None

    def run(self) -> None:
        while True:
            if self._model:
                self._model.read_last_reply()
            request = self._channel.receive()
            try:
                self._channel.send(self._answer(request))
            except Exception as error:
                print(f"\n{traceback.format_exc()}", file=sys.stderr)
                self._monitor.send_failure_details(request.id)
                self._channel.send(protocol.Failed(request.id, _message(error), self._monitor.removed_reason()))

    def _answer(self, request: protocol.Work) -> protocol.Result:
        match request:
            case protocol.Load() if request.pooling:
                return self._load_encoder(request)
            case protocol.Embed() if self._encoder:
                return self._encoder.embed(request)
            case protocol.Load():
                return self._load(request)
            case protocol.ParseConfig():
                return self._parse_config(request)
            case protocol.QueryMachine():
                return self._query_machine(request)
            case protocol.RunGraph():
                return self._run_graph(request)
        if self._model is None or isinstance(request, protocol.Embed):
            raise RuntimeError("No model is loaded.")
        match request:
            case protocol.Activate():
                return self._model.activate(request)
            case protocol.Generate():
                return self._model.generate(request)
            case protocol.Trace():
                return self._model.trace(request)

    def _import_backend(self, name: str, request_id: int) -> Backend:
        self._channel.send(protocol.Entered(request_id, "import"))
        backend = open_backend(name)
        self._monitor.send_libraries(request_id)
        return backend

    def _load(self, request: protocol.Load) -> protocol.Loaded:
        backend = self._import_backend(request.backend, request.id)
        from engine.worker.loaded_model import LoadedModel  # needs numpy

        self._model = LoadedModel(self._channel, self._monitor, backend, request)
        return protocol.Loaded(request.id, self._model.device_type, self._monitor.luid, backend.runtime)

    def _load_encoder(self, request: protocol.Load) -> protocol.Loaded:
        self._channel.send(protocol.Entered(request.id, "import"))
        from engine.worker.encoder import LoadedEncoder  # these need ONNX Runtime
        from engine.worker.sessions import RUNTIME

        self._encoder = LoadedEncoder(self._channel, self._monitor, request)
        return protocol.Loaded(request.id, self._encoder.device_type, self._monitor.luid, RUNTIME)

    def _parse_config(self, request: protocol.ParseConfig) -> protocol.ConfigParsed:
        self._channel.send(protocol.Entered(request.id, "import"))
        from engine.worker.backends.genai import GenaiBackend  # needs the runtime

        return protocol.ConfigParsed(request.id, GenaiBackend().unknown_keys(request.config))

    def _query_machine(self, request: protocol.QueryMachine) -> protocol.MachineQueried:
        runtime = import_error = None
        try:
            runtime = self._import_backend("genai", request.id).runtime
        except Exception as error:
            import_error = _message(error)
        levels = machine.feature_levels(request.luids)
        providers = machine.vendor_providers() if request.catalog else None
        self._monitor.send_libraries(request.id)
        return protocol.MachineQueried(request.id, levels, runtime, import_error, providers)

    def _run_graph(self, request: protocol.RunGraph) -> protocol.GraphRan:
        self._channel.send(protocol.Entered(request.id, "import"))
        from engine.worker.graphs import run_graph  # needs ONNX Runtime

        return run_graph(self._channel, self._monitor, request)


def _prepare_process(parent_pid: int) -> None:
    if sys.platform == "win32":
        isolate_this_process()
    elif sys.platform == "linux":
        # Die with the app. A closed channel is not enough: the runtime holds the GIL, so a hung worker misses it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(0)


def _message(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        # Windows writes its errors in the local code page, and the binding assumes UTF-8. The real error is inside.
        return error.object.decode(locale.getencoding(), "replace")
    return f"{type(error).__name__}: {error}".strip()
