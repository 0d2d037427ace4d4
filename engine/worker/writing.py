"""Write a reply's tokens after its prompt has been read, in the quickest way that its options allow."""

from collections.abc import Iterator

from engine.worker import protocol, sampling
from engine.worker.backends.interface import Backend, Draw
from engine.worker.guessing import Guesser

Written = tuple[int, protocol.Logprobs | None]


def write_reply(
    backend: Backend, request: protocol.Generate, sampler: sampling.Sampler | None, tokens: list[int]
) -> Iterator[Written]:
    """Yield the tokens that follow `tokens`, and append each to it, until the context or `max_tokens` is reached.

    Without a sampler, the backend chooses them, as it would in a user's script.
    """
    context = request.search["max_length"]
    end = min(context, len(tokens) + (request.max_tokens or context))
    if sampler is None:
        source = _stepped(backend, ends_by_itself=not request.keep)
    elif draw := sampler.as_draw(backend.most_drawn_from, len(tokens), context):
        source = _chosen_on_the_device(backend, sampler, draw, tokens, end)
    else:
        guesses = backend.checks_guesses and request.extras is not None and request.extras.guess_ahead
        source = _sampled(backend, sampler, Guesser() if guesses else None, tokens, end)
    for written in source:
        tokens.append(written[0])
        yield written
        if len(tokens) >= end:
            return


def _stepped(backend: Backend, *, ends_by_itself: bool) -> Iterator[Written]:
    while True:
        yield backend.step(), None
        if ends_by_itself and backend.is_done():
            return


def _sampled(
    backend: Backend, sampler: sampling.Sampler, guesser: Guesser | None, tokens: list[int], end: int
) -> Iterator[Written]:
    """Choose each token here. The row after a guess is used only if the sampler chose that very token by itself."""
    rows, guesses = [backend.logits()], list[int]()
    while True:
        for row, guess in zip(rows, [*guesses, None], strict=True):
            yield (written := sampler.choose(row, tokens))
            if written[0] != guess:
                break
        if guesses:
            backend.rewind(len(tokens) - 1)
        guesses = guesser.guess(tokens)[: end - len(tokens) - 1] if guesser else []
        rows = backend.write([tokens[-1], *guesses])


def _chosen_on_the_device(
    backend: Backend, sampler: sampling.Sampler, draw: Draw, tokens: list[int], end: int
) -> Iterator[Written]:
    first = backend.logits()
    yield sampler.choose(first, tokens)
    while True:
        for token in backend.run_ahead(tokens[-1], draw, end - len(tokens)):
            if not 0 <= token < len(first):
                raise FloatingPointError(sampling.NOT_FINITE)
            yield token, None
