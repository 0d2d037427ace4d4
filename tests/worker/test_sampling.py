import math
from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest

from engine.models.loop import queued
from engine.models.loop.decoder import Decoder
from engine.shared_types import DRAW_SETTINGS, STATE, STATE_HEADER
from engine.worker import protocol
from engine.worker.backends.direct.queued import draw_vector
from engine.worker.backends.direct.runner import state_for
from engine.worker.guessing import Guesser
from engine.worker.sampling import Sampler

LOGITS = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))


def sampler(top_k=1, top_p=1.0, temperature=1.0, **extras):
    search = {"do_sample": top_k > 1, "top_k": top_k, "top_p": top_p, "temperature": temperature, "random_seed": 1}
    return Sampler(protocol.Generate([], search, [], extras=protocol.Extras(**extras)), shares_draws=True)


def test_min_p_keeps_the_tokens_that_are_likely_enough_in_their_own_proportions():
    chooser = sampler(top_k=4, min_p=0.25)

    counts = Counter(chooser.choose(LOGITS, [])[0] for _ in range(3000))

    assert [counts[token] / 3000 for token in range(4)] == pytest.approx([10 / 19, 6 / 19, 3 / 19, 0], abs=0.025)
    assert counts[3] == 0


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [({"presence_penalty": 0.6}, [0, 1, 0, 0, 0, 0]), ({"frequency_penalty": 0.6}, [0, 1, 0, 1, 0, 2])],
)
def test_presence_counts_once_and_frequency_each_time_and_neither_counts_the_prompt(penalty, expected):
    chooser = sampler(**penalty)

    assert [chooser.choose(LOGITS, [0, 0, 0])[0] for _ in expected] == expected


def test_log_probabilities_are_the_models_own_whatever_the_options():
    chooser = sampler(presence_penalty=2, logprobs=2)
    chooser.choose(LOGITS + 7, [])

    token, logprobs = chooser.choose(LOGITS + 7, [])

    assert token == 1 and [each for each, _ in logprobs] == [1, 0, 1]
    assert [math.exp(value) for _, value in logprobs] == pytest.approx([0.3, 0.5, 0.3], abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_end_the_reply(bad):
    with pytest.raises(FloatingPointError, match="not finite"):
        sampler().choose(np.array([1, bad], np.float32), [])


@pytest.mark.parametrize("vocabulary", [40, 259, 49_152, 151_937])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (5, 1.0), (40, 0.9)])
def test_the_graphs_that_choose_on_a_gpu_choose_the_samplers_tokens(vocabulary, top_k, top_p):
    """They run on the CPU here, with vocabularies that need none, one and two rounds of narrowing down."""
    host, random = sampler(top_k, top_p, 0.8), np.random.default_rng(0)
    graph = queued.choosers(Decoder([], vocabulary, "float32", [], {}, [], []))["greedy" if top_k == 1 else "sampling"]
    session, draws = ort.InferenceSession(graph.SerializeToString()), draw_vector(host.as_draw(64, 10, 40), 40)
    state, wanted = state_for([0], 9, 1), []
    for _ in range(16):
        logits = random.normal(0, 2, (1, 1, vocabulary)).astype(np.float32)
        wanted.append(host.choose(logits.ravel(), [])[0])
        feeds = {"logits": logits, STATE: state, "draws": draws}
        (state,) = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})

    assert state.tolist() == [25, 26, 0, *wanted, wanted[-1], 25] and len(draws) > DRAW_SETTINGS
    feeds["logits"] = np.full_like(logits, np.nan)
    (state,) = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    assert state[STATE_HEADER] == vocabulary


def test_a_longer_match_earns_more_guesses_and_a_short_one_none():
    text = list(range(100, 120))

    assert Guesser().guess([*text, 1, *text[:1]]) == []
    assert Guesser().guess([*text, 1, *text[:3]]) == text[3:6]
    assert Guesser().guess([*text, 1, *text[:9]]) == text[9:16]
