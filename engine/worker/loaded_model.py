"""The worker's model, on whichever backend: switch its adapter, write a reply with it, or trace its logits."""

import sys
import time
from typing import Any

import numpy as np

from engine.worker import protocol
from engine.worker.backends.interface import Backend, Logits
from engine.worker.channel import Channel
from engine.worker.device_monitor import DeviceMonitor
from engine.worker.parking import Parking
from engine.worker.protocol import Entered, Finished
from engine.worker.sampling import Sampler
from engine.worker.sequence import KeptSequence, Sequence, greedy
from engine.worker.writing import write_reply

_QUIET_BEFORE_READING_S = 0.2
_ADAPTER_TEST_TOKENS = [40, 77, 120, 33, 90, 61]


class LoadedModel:
    def __init__(self, channel: Channel, monitor: DeviceMonitor, backend: Backend, request: protocol.Load) -> None:
        """Load the model that `request` names."""
        self._channel, self._monitor, self._backend = channel, monitor, backend
        self._kept: KeptSequence | None = None
        self._parking = Parking(backend)
        self._confirmed_adapters: set[str] = set()
        self._base_logits: Logits = None
        channel.send(Entered(request.id, "load"))
        if request.binding.uses_direct3d:
            monitor.watch_direct3d(backend.native_library, request.id, capture=request.capture)
        self.device_type = backend.load(request)
        monitor.find_gpu(request.binding)
        print(file=sys.stderr)  # ends the line that the runtime's Agility SDK warning leaves open
        monitor.send_libraries(request.id)
        monitor.poll(request.id)

    def activate(self, request: protocol.Activate) -> protocol.Activated:
        self._channel.send(Entered(request.id, "adapter"))
        self._kept = None  # its cache was computed under another adapter
        self._parking.clear()
        self._backend.end()
        if request.file and request.confirm and request.file not in self._confirmed_adapters:
            if self._base_logits is None:
                self._base_logits = self._test_logits(request.baseline)
            if (self._test_logits(request.file) == self._base_logits).all():
                raise RuntimeError("The runtime took the adapter, but it has no effect.")
            self._confirmed_adapters.add(request.file)
        self._backend.activate(request.file)
        return protocol.Activated(request.id)

    def generate(self, request: protocol.Generate) -> Finished:
        started_s = time.perf_counter()
        self._channel.send(Entered(request.id, "generator"))
        if self._monitor.removed_reason():
            raise RuntimeError("The GPU was removed or reset since the model was loaded.")
        sampler = self._sampler_for(request)
        search = greedy(request.search) if sampler else request.search
        sequence = self._kept_sequence(request) if request.keep else self._new_sequence(search, request.tokens)
        try:
            self._backend.expect(len(request.tokens), request.tiles)
            self._prefill(sequence, request)
            return self._decode(sequence, sampler, request, started_s)
        finally:
            if not request.keep:
                self._backend.end()
            self._monitor.poll(request.id)

    def trace(self, request: protocol.Trace) -> protocol.Traced:
        self._channel.send(Entered(request.id, "generator"))
        sequence, tokens, rows = self._new_sequence(request.search, request.tokens), [], []
        self._channel.send(Entered(request.id, "prefill"))
        list(sequence.prefill(request.chunk_tokens))
        for step in range(request.steps):
            self._channel.send(Entered(request.id, "decode"))
            if request.forced is None:
                tokens.append(self._backend.step())
            elif step:
                self._backend.read(request.forced[step - 1 : step])
            rows.append(self._backend.logits())
            if request.forced is None and self._backend.is_done():
                break
        self._backend.end()
        np.save(request.file, np.stack(rows))
        return protocol.Traced(request.id, request.forced or tokens)

    def read_last_reply(self) -> None:
        """Use the time before the next request to read the last reply into the kept cache."""
        wait_s = _QUIET_BEFORE_READING_S
        while self._kept and self._kept.has_unread_reply and self._channel.stays_quiet(wait_s):
            wait_s = 0
            if not self._kept.read_reply_chunk():
                self._kept = None
                self._backend.end()

    def _sampler_for(self, request: protocol.Generate) -> Sampler | None:
        """Return our own sampler, unless the backend can choose this reply's tokens by itself."""
        needs_new_seed = request.keep and request.search["do_sample"]
        if self._backend.chooses_tokens and not needs_new_seed and not request.extras:
            return None
        return Sampler(request, shares_draws=self._backend.most_drawn_from > 0)

    def _new_sequence(self, search: dict[str, Any], prompt: list[int]) -> Sequence:
        self._kept = None
        return Sequence(self._backend, search, prompt)

    def _kept_sequence(self, request: protocol.Generate) -> Sequence:
        self._kept = self._kept and self._parking.exchange(self._kept, request)
        if self._kept and self._kept.rewind_for(request):
            self._channel.send(protocol.Reused(request.id, self._kept.read_tokens))
        else:
            self._kept = None  # in case that the next line fails
            self._kept = KeptSequence(self._backend, request.search)
        self._kept.serve(request)
        return self._kept

    def _test_logits(self, adapter_file: str | None) -> Logits:
        """Return the logits of a few fixed tokens under an adapter, to see whether it has any effect."""
        self._backend.activate(adapter_file)
        search = {"max_length": protocol.ADAPTER_TEST_CONTEXT, "past_present_share_buffer": True}
        list(self._new_sequence(search, _ADAPTER_TEST_TOKENS).prefill())
        logits = self._backend.logits()
        self._backend.end()
        return logits

    def _prefill(self, sequence: Sequence, request: protocol.Generate) -> None:
        self._channel.send(Entered(request.id, "prefill"))
        for done in sequence.prefill(request.chunk_tokens):
            self._channel.send(protocol.Prefilled(request.id, done))
            if self._channel.is_cancelled(request.id):
                return
        self._channel.send(Entered(request.id, "decode"))

    def _decode(
        self, sequence: Sequence, sampler: Sampler | None, request: protocol.Generate, started_s: float
    ) -> Finished:
        """Send tokens until one of the rules ends the reply. Stop strings are the app's to find, as it has the text."""
        if self._channel.is_cancelled(request.id):
            return Finished(request.id, "stopped")
        for count, (token, logprobs) in enumerate(write_reply(self._backend, request, sampler, sequence.tokens), 1):
            if token in request.end_tokens:
                return Finished(request.id, "end")
            self._channel.send(protocol.Token(request.id, token, time.perf_counter() - started_s, logprobs))
            if sampler and sampler.is_complete:
                return Finished(request.id, "end")
            if count == request.max_tokens:
                return Finished(request.id, "max_tokens")
            if self._channel.is_cancelled(request.id):
                return Finished(request.id, "stopped")
            self._monitor.poll_if_due(request.id)
        return Finished(request.id, "context")
