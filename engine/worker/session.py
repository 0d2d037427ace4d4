"""Load one model and generate with it, through the calls that every pinned release of the runtime shares."""

import contextlib
import ctypes
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from engine import protocol
from engine.protocol import Entered, Finished
from engine.worker import machine
from engine.worker.channel import Channel

_POLL_INTERVAL_S = 0.5


class Session:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._og: Any = None
        self._model: Any = None
        self._watch: Any = None  # a DeviceWatch, on DirectML
        self._polled_at = -math.inf

    def import_runtime(self, request_id: int) -> str:
        self._channel.send(Entered(request_id, "import"))
        import onnxruntime_genai as og

        if not hasattr(og, "Model"):
            raise ImportError("onnxruntime_genai has lost its files: another flavour of it was uninstalled")
        self._og = og
        self.send_libraries(request_id)
        return f"{og.__id__} {og.__version__}"

    def load(self, request: protocol.Load) -> protocol.Loaded:
        runtime = self.import_runtime(request.id)
        self._channel.send(Entered(request.id, "load"))
        if request.capture:
            # Not the options that print inputs, tokens or logits: logs end up in reports.
            self._og.set_log_options(enabled=True, ansi_tags=False, warning=True, ort_lib=True)
        if sys.platform == "win32" and request.provider == "dml":
            from engine.windows.directml import DeviceWatch

            def on_layers(came_on: dict[str, bool]) -> None:
                self._channel.send(protocol.Layers(request.id, came_on))

            self._watch = DeviceWatch(on_layers if request.capture else None)
        self._model = self._open(request)
        print(file=sys.stderr)  # ends the line that the runtime's Agility SDK warning leaves open
        self.send_libraries(request.id)
        self._poll_gpu(request.id)
        return protocol.Loaded(request.id, self._model.device_type, self._watch.luid if self._watch else None, runtime)

    def generate(self, request: protocol.Generate) -> Finished:
        """Each reply gets a new generator. On DirectML a rewound one gives wrong tokens without an error."""
        started = time.perf_counter()
        self._channel.send(Entered(request.id, "generator"))
        if self.removed_reason():
            raise RuntimeError("The GPU was removed or reset since the model was loaded.")
        params = self._og.GeneratorParams(self._model)
        params.set_search_options(**request.search)
        generator = self._og.Generator(self._model, params)
        try:
            self._prefill(generator, request)
            return self._decode(generator, request, started)
        finally:
            del generator
            self._poll_gpu(request.id)

    def removed_reason(self) -> int:
        return int(self._watch.removed_reason()) if self._watch else 0

    def send_libraries(self, request_id: int) -> None:
        self._channel.send(protocol.Libraries(request_id, machine.loaded_libraries()))

    def send_last_words(self, request_id: int) -> None:
        """After a failure, before the supervisor ends this process."""
        self.send_libraries(request_id)
        self._poll_gpu(request_id)
        for text in self._watch.read_dred() if self._watch else []:
            self._channel.send(protocol.Note(request_id, "dred", "error", text))

    def _open(self, request: protocol.Load) -> Any:
        if request.config is None:
            return self._og.Model(self._configure(request.folder, request))
        # The runtime parses the file when the Config is made, and resolves its relative path only at the load.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            Path("genai_config.json").write_text(json.dumps(request.config, ensure_ascii=False), encoding="utf-8")
            config = self._configure(".", request)
        with contextlib.chdir(request.folder):
            return self._og.Model(config)

    def _configure(self, folder: str, request: protocol.Load) -> Any:
        config = self._og.Config(folder)
        config.overlay(json.dumps(request.overlay))
        config.clear_providers()  # this alone means the CPU: 0.13 refuses "cpu" as a name
        if request.luid is not None:
            # In capitals: 0.13 takes options for "dml" without complaint, ignores them, and uses the first GPU.
            high, low = (ctypes.c_int32(half).value for half in (request.luid >> 32, request.luid))
            config.append_provider("DML")
            config.set_provider_option("DML", "luid", f"{high}:{low}")  # parsed as signed numbers
        return config

    def _prefill(self, generator: Any, request: protocol.Generate) -> None:
        import numpy as np

        self._channel.send(Entered(request.id, "prefill"))
        tokens = np.array(request.tokens, np.int32)
        step = request.chunk_tokens or len(tokens)
        for start in range(0, len(tokens), step):
            if self._channel.is_cancelled(request.id):
                return
            generator.append_tokens(tokens[start : start + step])
            self._channel.send(protocol.Prefilled(request.id, min(start + step, len(tokens))))
        self._channel.send(Entered(request.id, "decode"))

    def _decode(self, generator: Any, request: protocol.Generate, started: float) -> Finished:
        count = 0
        while not self._channel.is_cancelled(request.id):
            generator.generate_next_token()
            token = int(generator.get_next_tokens()[0])
            if token in request.end_tokens:
                return Finished(request.id, "end")
            self._channel.send(protocol.Token(request.id, token, time.perf_counter() - started))
            count += 1
            if count == request.max_tokens:
                return Finished(request.id, "max_tokens")
            if generator.is_done():
                return Finished(request.id, "context")
            if time.monotonic() - self._polled_at > _POLL_INTERVAL_S:
                self._poll_gpu(request.id)
        return Finished(request.id, "stopped")

    def _poll_gpu(self, request_id: int) -> None:
        """Read only during a request and only on our own GPU, so no idle GPU is ever woken for it."""
        self._polled_at = time.monotonic()
        if self._watch is None:
            return
        for message in self._watch.take_messages():
            self._channel.send(protocol.Note(request_id, *message))
        if memory := self._watch.video_memory():
            self._channel.send(protocol.VideoMemory(request_id, *memory))
