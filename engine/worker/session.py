"""Load one model and generate with it, through the calls that every pinned release of the runtime shares."""

import math
import sys
import time
from typing import Any

from engine import protocol
from engine.protocol import Entered, Finished
from engine.worker import loading, machine
from engine.worker.channel import Channel

_POLL_INTERVAL_S = 0.5
_PROBE_TOKENS = [40, 77, 120, 33, 90, 61]


class Session:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._og: Any = None
        self._model: Any = None
        self._adapters: Any = None
        self._loaded_adapters: set[str] = set()
        self._active: str | None = None
        self._base_logits: Any = None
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
        self._model = loading.open_model(self._og, request)
        print(file=sys.stderr)  # ends the line that the runtime's Agility SDK warning leaves open
        self.send_libraries(request.id)
        self._poll_gpu(request.id)
        return protocol.Loaded(request.id, self._model.device_type, self._watch.luid if self._watch else None, runtime)

    def activate(self, request: protocol.Activate) -> protocol.Activated:
        self._channel.send(Entered(request.id, "adapter"))
        if request.file and request.file not in self._loaded_adapters:
            if request.confirm and self._base_logits is None:
                self._base_logits = self._logits(request.baseline and self._load_adapter(request.baseline))
            self._load_adapter(request.file)
            if request.confirm and (self._logits(request.file) == self._base_logits).all():
                raise RuntimeError("The runtime took the adapter, but it has no effect.")
        self._active = request.file
        return protocol.Activated(request.id)

    def parse_config(self, request: protocol.ParseConfig) -> protocol.ConfigParsed:
        self.import_runtime(request.id)
        return protocol.ConfigParsed(request.id, loading.unknown_keys(self._og, request.config))

    def generate(self, request: protocol.Generate) -> Finished:
        """Each reply gets a new generator. On DirectML a rewound one gives wrong tokens without an error."""
        started = time.perf_counter()
        self._channel.send(Entered(request.id, "generator"))
        if self.removed_reason():
            raise RuntimeError("The GPU was removed or reset since the model was loaded.")
        generator = self._new_generator(request.search, self._active)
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

    def _new_generator(self, search: dict[str, Any], adapter: str | None) -> Any:
        params = self._og.GeneratorParams(self._model)
        params.set_search_options(**search)
        generator = self._og.Generator(self._model, params)
        if adapter:
            generator.set_active_adapter(self._adapters, adapter)
        return generator

    def _load_adapter(self, file: str) -> str:
        self._adapters = self._adapters or self._og.Adapters(self._model)
        if file not in self._loaded_adapters:
            self._adapters.load(file, file)
            self._loaded_adapters.add(file)
        return file

    def _logits(self, adapter: str | None) -> Any:
        generator = self._new_generator({"max_length": 16, "past_present_share_buffer": True}, adapter)
        generator.append_tokens(_PROBE_TOKENS)
        return generator.get_logits().copy()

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
