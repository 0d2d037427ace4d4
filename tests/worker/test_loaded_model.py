"""The worker's own code on the real runtime, in the test's process, where its logits and every step can be seen."""

import itertools
import operator
import random

import numpy as np
import pytest

from engine.worker import protocol
from tests.support.worker import Worker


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
