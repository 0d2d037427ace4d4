"""What lies above the backend interface works with any backend. This one only records what it is asked to do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.worker import protocol
from engine.worker.backends.interface import Backend
from engine.worker.sequence import KeptSequence

SEARCH = {"max_length": 10_000, "do_sample": False}


class RecordingBackend(Backend):
    """`cache` holds each token with the size of the chunk that it was read in, which is 0 for a written one."""

    def begin(self, search, prompt):
        self.cache = []

    def rewind(self, position):
        assert position <= len(self.cache)
        del self.cache[position:]
        return True

    def read(self, tokens):
        self.cache += [(token, len(tokens)) for token in tokens]

    def step(self):
        self.cache.append((token := len(self.cache) % 3, 0))
        return token

    def logits(self):
        return np.zeros(3, np.float32)

    load = activate = is_done = end = None


# Each turn cuts some tokens off the chat, adds some, has a reply written, and may leave time to read that again.
TURNS = st.tuples(st.integers(0, 90), st.integers(40, 150), st.integers(0, 100), st.booleans())


@given(st.lists(TURNS, min_size=2, max_size=6), st.sampled_from([None, 31]))
def test_the_cache_always_holds_the_prompt_as_a_fresh_run_would_have_read_it(turns, longest_chunk):
    backend, chat = RecordingBackend(), []
    sequence, shortest = KeptSequence(backend, SEARCH, longest_chunk), 10 if longest_chunk else 32
    for number, (cut, added, written, pauses) in enumerate(turns, 3):
        unchanged = chat[: max(0, len(chat) - cut)]
        request, read_before = protocol.Generate(unchanged + [number] * added, SEARCH, []), sequence.read_tokens

        assert sequence.rewind_for(request)
        reused = sequence.read_tokens
        sequence.serve(request)
        list(sequence.prefill(128))

        assert [token for token, _ in backend.cache] == request.tokens
        assert all(shortest <= size <= (longest_chunk or 128 + shortest) for _, size in backend.cache)
        reusable = min(len(unchanged), read_before - 1)
        assert reused == (reusable if reusable >= shortest else 0)
        chat = request.tokens + [sequence.next_token() for _ in range(written)]
        while pauses and sequence.has_unread_reply:
            assert sequence.read_reply_chunk()
