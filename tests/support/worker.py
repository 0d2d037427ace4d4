"""Run the worker's own code in the test's process, where its logits and every step can be seen."""

import os

from engine.worker import protocol
from engine.worker.backends import open_backend
from engine.worker.device_monitor import DeviceMonitor
from engine.worker.loaded_model import LoadedModel

GREEDY = {"max_length": 4096, "do_sample": False}


class Worker:
    """Stands in for the channel of a model that is loaded here. `cancel_after` is given each response."""

    def __init__(self, load):
        """`load` is a request, or the folder of a model for GenAI."""
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        load = load if isinstance(load, protocol.Load) else protocol.Load(str(load))
        self.responses, self.cancel_after, self.prompt_logits = [], lambda _: False, None
        self.backend, self._is_cancelled = open_backend(load.backend), False
        self._search = GREEDY | ({"max_length": load.loop.context} if load.loop else {})
        self.model = LoadedModel(self, DeviceMonitor(self), self.backend, load)

    def generate(self, tokens, search=None, **options):
        self.responses, self._is_cancelled, self.prompt_logits = [], False, None
        options = {"chunk_tokens": 128 if self.backend.chooses_tokens else None, **options}
        return self.model.generate(protocol.Generate(tokens, self._search | (search or {}), [], **options))

    @property
    def reply(self):
        return [each.token for each in self.sent(protocol.Token)]

    @property
    def reused(self):
        return sum(each.tokens for each in self.sent(protocol.Reused))

    def sent(self, kind):
        return [response for response in self.responses if isinstance(response, kind)]

    def send(self, response):
        self.responses.append(response)
        self._is_cancelled |= self.cancel_after(response)
        if response == protocol.Entered(0, "decode"):
            self.prompt_logits = self.backend.logits().copy()

    def is_cancelled(self, _):
        return self._is_cancelled

    def stays_quiet(self, _):
        return True
