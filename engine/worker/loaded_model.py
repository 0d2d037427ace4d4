"""Load one model and generate with it."""

import math
import sys
import time
from typing import TYPE_CHECKING, Any

from engine.worker import machine, protocol
from engine.worker.backends import genai_loading
from engine.worker.backends.genai import Generation
from engine.worker.channel import Channel
from engine.worker.protocol import Entered, Finished

if TYPE_CHECKING:
    from engine.worker.sequence import Continuation

_POLL_INTERVAL_S = 0.5
_IDLE_AFTER_S = 0.2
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
        self._kept: Continuation | None = None
        self._longest_piece: int | None = None
        self._watch: Any = None  # a DeviceWatch, on DirectML
        self._polled_at = -math.inf

    def import_runtime(self, request_id: int) -> str:
        self._channel.send(Entered(request_id, "import"))
        # numpy first, as in users' scripts: with another order, a release that damages the heap ends otherwise.
        import numpy  # noqa: F401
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
        self._model, self._longest_piece = genai_loading.open_model(self._og, request), request.longest_piece
        print(file=sys.stderr)  # ends the line that the runtime's Agility SDK warning leaves open
        self.send_libraries(request.id)
        self._poll_gpu(request.id)
        return protocol.Loaded(request.id, self._model.device_type, self._watch.luid if self._watch else None, runtime)

    def activate(self, request: protocol.Activate) -> protocol.Activated:
        self._channel.send(Entered(request.id, "adapter"))
        self._kept = None  # it was computed under another adapter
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
        return protocol.ConfigParsed(request.id, genai_loading.unknown_keys(self._og, request.config))

    def generate(self, request: protocol.Generate) -> Finished:
        started = time.perf_counter()
        self._channel.send(Entered(request.id, "generator"))
        if self.removed_reason():
            raise RuntimeError("The GPU was removed or reset since the model was loaded.")
        generation = (
            self._continue(request) if request.keep else self._begin(request.search, request.tokens, self._active)
        )
        try:
            self._prefill(generation, request)
            return self._decode(generation, request, started)
        finally:
            del generation
            self._poll_gpu(request.id)

    def use_idle_time(self) -> None:
        """Read the last reply into the kept cache, until a request arrives."""
        wait_s = _IDLE_AFTER_S
        while self._kept and self._kept.has_unread_reply and self._channel.stays_quiet(wait_s):
            wait_s = 0
            if not self._kept.read_reply_piece():
                self._kept = None

    def trace(self, request: protocol.Trace) -> protocol.Traced:
        import numpy as np

        self._channel.send(Entered(request.id, "generator"))
        generation, tokens, rows = self._begin(request.search, request.tokens, self._active), [], []
        self._channel.send(Entered(request.id, "prefill"))
        list(generation.prefill())
        for step in range(request.steps):
            self._channel.send(Entered(request.id, "decode"))
            if request.forced is None:
                tokens.append(generation.next_token())
            elif step:
                generation.generator.append_tokens(np.array(request.forced[step - 1 : step], np.int32))
            rows.append(generation.logits())
            if request.forced is None and generation.is_full():
                break
        np.save(request.file, np.stack(rows))
        return protocol.Traced(request.id, request.forced or tokens)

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

    def _begin(self, search: dict[str, Any], tokens: list[int], adapter: str | None) -> Generation:
        self._kept = None  # two caches might not fit
        generation = Generation(self._og, self._model, search, tokens, self._longest_piece)
        self._adapt(generation, adapter)
        return generation

    def _continue(self, request: protocol.Generate) -> Generation:
        from engine.worker.sequence import Continuation

        if self._kept and self._kept.rewind_for(request.search, request.tokens if request.reuse else []):
            self._channel.send(protocol.Rewound(request.id, self._kept.read))
        else:
            self._kept = None  # freed before the next is made
            self._kept = Continuation(self._og, self._model, request.search, self._longest_piece)
            self._adapt(self._kept, self._active)
        self._kept.begin(request.search, request.tokens, request.reuse)
        return self._kept

    def _adapt(self, generation: Generation, adapter: str | None) -> None:
        if adapter:
            generation.generator.set_active_adapter(self._adapters, adapter)

    def _load_adapter(self, file: str) -> str:
        if not hasattr(self._og, "Adapters"):
            raise NotImplementedError("This release of the runtime has no LoRA adapters. They came with 0.5.0.")
        self._adapters = self._adapters or self._og.Adapters(self._model)
        if file not in self._loaded_adapters:
            self._adapters.load(file, file)
            self._loaded_adapters.add(file)
        return file

    def _logits(self, adapter: str | None) -> Any:
        generation = self._begin({"max_length": 16, "past_present_share_buffer": True}, _PROBE_TOKENS, adapter)
        list(generation.prefill())
        return generation.logits()

    def _prefill(self, generation: Generation, request: protocol.Generate) -> None:
        self._channel.send(Entered(request.id, "prefill"))
        for done in generation.prefill(request.chunk_tokens):
            self._channel.send(protocol.Prefilled(request.id, done))
            if self._channel.is_cancelled(request.id):
                return
        self._channel.send(Entered(request.id, "decode"))

    def _decode(self, generation: Generation, request: protocol.Generate, started: float) -> Finished:
        count = 0
        while not self._channel.is_cancelled(request.id):
            token = generation.next_token()
            if token in request.end_tokens:
                return Finished(request.id, "end")
            self._channel.send(protocol.Token(request.id, token, time.perf_counter() - started))
            count += 1
            if count == request.max_tokens:
                return Finished(request.id, "max_tokens")
            if generation.is_full():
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
