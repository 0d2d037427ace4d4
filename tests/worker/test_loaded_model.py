"""The worker's own code on the real runtime, in the test's process, where its logits and every step can be seen."""

import itertools
import operator
import os
import random

import numpy as np
import pytest

from engine.worker import protocol
from engine.worker.backends import open_backend
from engine.worker.device_monitor import DeviceMonitor
from engine.worker.loaded_model import LoadedModel

GREEDY = {"max_length": 4096, "do_sample": False}


class Worker:
    """Stands in for the channel of a model that is loaded here. `cancel_after` is given each response."""

    def __init__(self, folder):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.responses, self.cancel_after, self.prompt_logits = [], lambda _: False, None
        self.backend, self._is_cancelled = open_backend("genai"), False
        self.model = LoadedModel(self, DeviceMonitor(self), self.backend, protocol.Load(str(folder)))

    def generate(self, tokens, **options):
        self.responses, self._is_cancelled = [], False
        return self.model.generate(protocol.Generate(tokens, GREEDY, [], chunk_tokens=128, **options))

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


def logit_differences(folder, seed):
    """Hold a chat with random edits, and yield for each turn how far a kept cache's logits are from a fresh one's."""
    chance, kept, fresh = random.Random(seed), Worker(folder), Worker(folder)
    chat, cached = [chance.randrange(3, 97) for _ in range(150)], []
    for _ in range(20):
        kept.generate(chat, max_tokens=chance.randint(1, 90), keep=True)
        fresh.generate(chat, max_tokens=1)

        yield abs(kept.prompt_logits - fresh.prompt_logits).max()
        shared = len(list(itertools.takewhile(bool, map(operator.eq, cached, chat))))
        assert shared - 64 <= sum(each.tokens for each in kept.sent(protocol.Reused)) <= shared

        cached, reply = chat, [each.token for each in kept.sent(protocol.Token)]
        if chance.random() < 0.5:  # the user takes a while to type
            kept.model.read_last_reply()
            cached = chat + reply
        typed = [chance.randrange(3, 97) for _ in range(chance.randint(1, 50))]
        added, edited = chat + reply + typed, chat[: chance.randint(100, len(chat))] + typed
        chat = chance.choice([added, added, edited, chat])


def test_a_kept_cache_gives_the_logits_of_a_fresh_one_at_every_turn(tiny):
    """Logits show a wrong cache at once. Text shows it only where that happens to change the likeliest token."""
    assert max(difference for seed in range(4) for difference in logit_differences(tiny, seed)) < 1e-4


def test_a_kept_cache_also_rounds_as_a_fresh_one_does(quantised):
    """The runtime's kernels differ in their last bits in about one turn of fifty, whatever the seed."""
    differences = [difference for seed in range(4) for difference in logit_differences(quantised, seed)]

    assert np.mean(np.array(differences) == 0) > 0.75


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_stop_is_heeded_before_another_token_is_written(tiny, keep, count):
    worker = Worker(tiny)
    worker.cancel_after = lambda _: len(worker.sent(protocol.Token)) == count

    finished = worker.generate([5] * 40, max_tokens=100, keep=keep)

    assert (finished.reason, len(worker.sent(protocol.Token))) == ("stopped", count)


def test_stop_is_heeded_before_another_chunk_is_read(tiny):
    worker = Worker(tiny)
    worker.cancel_after = lambda response: isinstance(response, protocol.Prefilled)

    finished = worker.generate([5] * 1000, max_tokens=100)

    assert finished.reason == "stopped" and not worker.sent(protocol.Token)
    assert [each.tokens for each in worker.sent(protocol.Prefilled)] == [128]
