"""What the routes of OpenAI's API share, and its two simplest parts: the list of models, and embeddings."""

import base64
import struct
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from starlette.routing import Route

from engine.case import Candidate, Options, Outcome, TokenLogprobs
from ui.server.answering import answering
from ui.server.dialects import common
from ui.server.errors import ApiError, invalid, refuse_any, unsupported
from ui.server.gateway import Question
from ui.server.offers import Details
from ui.server.writer import Json, Translated, Writer

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Sampled(msgspec.Struct, kw_only=True):
    """The fields of every request that writes text, with those that other local servers have added."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    logit_bias: Any = None
    grammar: Any = None
    json_schema: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    structured_outputs: Any = None

    def options(self, **others: Any) -> Options:
        refuse_any(self, "logit_bias", "grammar", "json_schema")
        refuse_any(self, "guided_json", "guided_regex", "guided_choice", "structured_outputs")
        if self.n not in (None, 1):
            raise unsupported("n", "more than one choice (n)", "Send a request for each.")
        names = "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop"
        penalty = self.repetition_penalty or self.repeat_penalty
        return common.options_from(
            **{name: getattr(self, name) for name in names}, repetition_penalty=penalty, **others
        )

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Format(msgspec.Struct):
    """The form of an answer. Chat completions keep the schema one level deeper than responses do."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | bool | None = None
    json_schema: Json | None = None


def schema_of(form: Format | None, param: str) -> Json | None:
    if form is None or form.type == "text":
        return None
    schema = (form.json_schema or {}).get("schema", form.schema)
    if schema is None and form.type == "json_object":
        return common.ANY_OBJECT
    if schema is not True and not isinstance(schema, dict):
        raise invalid(param, "is json_schema, but has no schema. Add it.")
    return {} if schema is True else schema


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def model_list(listing: list[Details]) -> Json:
    return {"object": "list", "data": [model_entry(each) for each in listing]}


def model_entry(details: Details) -> Json:
    entry = {"id": details.offer.name, "object": "model", "created": int(details.created_at), "owned_by": "dmlchat"}
    return entry | {"context_length": details.context}


def usage_of(outcome: Outcome) -> Json:
    return {
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.output_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.reused_tokens},
        "completion_tokens_details": {"reasoning_tokens": outcome.thinking_tokens},
    }


def logprob_list(tokens: Iterable[TokenLogprobs], unknown_bytes: list[int] | None = None) -> list[Json]:
    """`unknown_bytes` stands for the bytes of a token that is only part of a character."""

    def entry(each: Candidate) -> Json:
        data = unknown_bytes if "\ufffd" in each.token else list(each.token.encode())
        return {"token": each.token, "logprob": each.logprob, "bytes": data}

    return [entry(token) | {"top_logprobs": [entry(each) for each in token.top]} for token in tokens]


class ChunkWriter(Writer):
    """The stream of either kind of completion."""

    last_bytes = b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterable[Json]:
        return [error_body(error)]


class _EmbeddingsRequest(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class _EmbeddingsWriter(Writer):
    def __init__(self, request: _EmbeddingsRequest) -> None:
        super().__init__()
        self._is_packed, self._dimensions = request.encoding_format == "base64", request.dimensions

    def whole(self, outcome: Outcome) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": _packed(vector) if self._is_packed else vector}
            for index, vector in enumerate(common.shortened(outcome.embeddings, self._dimensions))
        ]
        usage = {"prompt_tokens": outcome.prompt_tokens, "total_tokens": outcome.prompt_tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _embeddings(request: _EmbeddingsRequest) -> Translated:
    question = Question(request.model, common.texts_to_embed(request.input), Options(task="embed"))
    return Translated(question, _EmbeddingsWriter(request))


ROUTES = [Route("/v1/embeddings", answering(_EmbeddingsRequest, _embeddings), methods=["POST"])]
