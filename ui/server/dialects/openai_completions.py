"""Translate OpenAI's plain completions, which continue a text without the model's chat template."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.routing import Route

from engine.case import Message, Outcome, TokenLogprobs
from ui.server.answering import answering
from ui.server.dialects import openai
from ui.server.errors import unsupported
from ui.server.gateway import Question
from ui.server.writer import Json, Piece, Text, Translated, is_cut, new_id

NO_SUFFIX = "Write the model's own fill-in-the-middle tokens into a raw prompt instead."


class CompletionRequest(openai.Sampled, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: str | None = None
    response_format: openai.Format | None = None


def translate(request: CompletionRequest) -> Translated:
    text = request.prompt[0] if isinstance(request.prompt, list) and len(request.prompt) == 1 else request.prompt
    if not isinstance(text, str):
        raise unsupported("prompt", "a prompt of tokens, or several prompts", "Send one text in each request.")
    if request.suffix:
        raise unsupported("suffix", step=NO_SUFFIX)
    if request.best_of not in (None, 1):
        raise unsupported("best_of")
    if request.echo and request.logprobs is not None:
        raise unsupported("echo", "log-probabilities of the prompt", "Leave out echo or logprobs.")
    schema = openai.schema_of(request.response_format, "response_format")
    options = request.options(
        task="complete", max_tokens=request.max_tokens, logprobs=request.logprobs, json_schema=schema
    )
    question = Question(request.model, [Message("user", text)], options)
    return Translated(question, _CompletionWriter(request, text), request.stream)


class _CompletionWriter(openai.ChunkWriter):
    def __init__(self, request: CompletionRequest, prompt: str) -> None:
        super().__init__()
        self._id, self._created, self._request = new_id("cmpl-"), int(time.time()), request
        self._echo, self._first_offset = prompt if request.echo else "", len(prompt)
        self._offset = self._first_offset

    def begin(self) -> Iterable[Json]:
        return [self._completion(self._echo)] if self._echo else []

    def add(self, piece: Piece) -> Iterable[Json]:
        assert isinstance(piece, Text)
        offset, self._offset = self._offset, self._offset + sum(len(each.token) for each in piece.logprobs)
        return [self._completion(piece.text, self._logprobs(piece.logprobs, offset))]

    def end(self, outcome: Outcome) -> Iterator[Json]:
        yield self._completion("", finish_reason=_finish_reason(outcome))
        if self._request.streams_usage:
            yield self._completion("") | {"choices": [], "usage": openai.usage_of(outcome)}

    def whole(self, outcome: Outcome) -> Json:
        logprobs = self._logprobs(self.logprobs, self._first_offset)
        completion = self._completion(self._echo + outcome.text, logprobs, _finish_reason(outcome))
        return completion | {"usage": openai.usage_of(outcome)}

    def _completion(self, text: str, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
        head = {"id": self._id, "object": "text_completion", "created": self._created, "model": self.model}
        return head | {"choices": [choice]}

    def _logprobs(self, tokens: list[TokenLogprobs], offset: int) -> Json | None:
        if self._request.logprobs is None:
            return None
        return {
            "tokens": [each.token for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [{each.token: each.logprob for each in (*token.top, token)} for token in tokens],
            "text_offset": list(itertools.accumulate((len(each.token) for each in tokens), initial=offset))[:-1],
        }


def _finish_reason(outcome: Outcome) -> str:
    return "length" if is_cut(outcome) else "stop"


ROUTES = [Route("/v1/completions", answering(CompletionRequest, translate), methods=["POST"])]
