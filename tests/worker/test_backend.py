"""What lies above the backend interface works with any backend. This one only records what it is asked to do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.worker import protocol
from engine.worker.backends.direct.runner import CHUNK_TARGET_S, next_chunk_tokens
from engine.worker.backends.interface import Backend
from engine.worker.sampling import Sampler
from engine.worker.sequence import KeptSequence
from engine.worker.writing import write_reply

SEARCH = {"max_length": 10_000, "do_sample": False}


class RecordingBackend(Backend):
    """`cache` holds each token with the position at which its chunk began, which is None for a written one."""

    def __init__(self, shortest=1, alignment=1):
        self.shortest_chunk_tokens, self.alignment_tokens, self.sizes = shortest, alignment, []

    def begin(self, search, prompt):
        self.cache = []

    def rewind(self, position):
        assert position <= len(self.cache)
        del self.cache[position:]
        return position

    def chunk_tokens(self, asked):
        return self.alignment_tokens if self.alignment_tokens > 1 else 128

    def read(self, tokens):
        self.sizes.append(len(tokens))
        self.cache += [(token, len(self.cache)) for token in tokens]

    def write(self, tokens):
        self.cache += [(token, None) for token in tokens]
        return [self.logits()]

    def logits(self):
        return np.eye(3, dtype=np.float32)[len(self.cache) % 3]

    load = activate = step = is_done = end = None


# Each turn cuts some tokens off the chat, adds some, has a reply written, and may leave time to read that again.
TURNS = st.tuples(st.integers(0, 90), st.integers(40, 150), st.integers(1, 100), st.booleans())


@given(st.lists(TURNS, min_size=2, max_size=6), st.sampled_from([(1, 1), (32, 1), (1, 16)]))
def test_the_cache_always_holds_the_prompt_as_a_fresh_run_would_have_read_it(turns, limits):
    backend, chat, (shortest, alignment) = RecordingBackend(*limits), [], limits
    sequence = KeptSequence(backend, SEARCH)
    for number, (cut, added, written, pauses) in enumerate(turns, 3):
        unchanged = chat[: max(0, len(chat) - cut)]
        request = protocol.Generate(unchanged + [number] * added, SEARCH, [], max_tokens=written)
        reusable = min(len(unchanged), sequence.read_tokens)

        assert sequence.rewind_for(request)
        reused = sequence.read_tokens
        sequence.serve(request)
        list(sequence.prefill())

        assert [token for token, _ in backend.cache] == request.tokens
        assert all(start is not None and start % alignment == 0 for _, start in backend.cache)
        assert all(shortest <= size < 128 + shortest for size in backend.sizes)
        assert reused == reusable - reusable % alignment
        reply = write_reply(backend, request, Sampler(request, shares_draws=False), sequence.tokens)
        chat = request.tokens + [token for token, _ in reply]
        while pauses and sequence.has_unread_reply:
            assert sequence.read_reply_chunk()
        assert not pauses or len(chat) - sequence.read_tokens < max(shortest, alignment)


@given(st.floats(1e-5, 0.01), st.floats(0, 0.1), st.lists(st.integers(1, 2000), min_size=1, max_size=8))
def test_chunks_grow_on_a_quick_device_and_never_near_the_timeout_on_a_slow_one(token_s, overhead_s, prompts):
    size = 64
    for left in [*prompts, 4000]:
        while left > 0:
            tokens = min(left, size)
            seconds = overhead_s + tokens * token_s
            assert seconds < 2 * CHUNK_TARGET_S
            size, left = next_chunk_tokens(size, tokens, seconds, 32, 512), left - tokens
    assert size == 512 or overhead_s + size * token_s > CHUNK_TARGET_S / 2
