"""Translate Ollama's API for chat, generation and embeddings. ollama_models has its routes that describe models."""

import datetime
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine.base import off_loop
from engine.case import Message, Options, Outcome, TokenLogprobs, ToolCall
from ui.server.answering import answer, answering, gateway_of, json_response, read_body
from ui.server.dialects import common, ollama_models, openai
from ui.server.dialects.openai_completions import NO_SUFFIX
from ui.server.errors import ApiError, refuse_any, unsupported
from ui.server.gateway import Question
from ui.server.writer import Json, Piece, Translated, Writer, is_cut, one_line


class _Options(msgspec.Struct):
    num_ctx: int | None = None
    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | bool | None = None
    arguments: Json | str | None = None


class _Tool(msgspec.Struct):
    """A tool, or a call of one."""

    function: _Function
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Tool] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Request(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    options: _Options | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    keep_alive: float | str | None = None

    def translated(self, messages: list[Message], **others: Any) -> Translated:
        given = msgspec.structs.asdict(self.options or _Options())
        options = common.options_from(
            context=given.pop("num_ctx") or None,
            max_tokens=given.pop("num_predict") or None,
            repetition_penalty=given.pop("repeat_penalty") or None,
            json_schema=self.format if isinstance(self.format, dict) else common.ANY_OBJECT if self.format else None,
            think=common.thinks(self.think),
            logprobs=self.top_logprobs or 0 if self.logprobs or self.top_logprobs else None,
            **given | others,
        )
        writer = _OllamaWriter(is_chat=isinstance(self, ChatRequest))
        return Translated(Question(self.model, messages, options), writer, self.stream is not False)


class ChatRequest(_Request, kw_only=True):
    messages: list[_Message] | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | None = None  # which Ollama lacks


class GenerateRequest(_Request, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: Any = None
    context: Any = None


def translate_chat(request: ChatRequest) -> Translated:
    functions = (each.function for each in request.tools or [])
    tools = [common.tool(each.name, each.description, each.parameters) for each in functions]
    messages = common.conversation(list(_messages(request.messages or [])))
    return request.translated(messages, **common.tool_options(tools, request.tool_choice))


def translate_generate(request: GenerateRequest) -> Translated:
    refuse_any(request, "template", *(("system", "images") if request.raw else ()))
    if request.context:
        raise unsupported("context", step="Use /api/chat, with the earlier messages.")
    if request.suffix:
        raise unsupported("suffix", step=NO_SUFFIX)
    question = Message(
        "user", request.prompt or "", tuple(common.image_from(x, "images") for x in request.images or [])
    )
    if request.raw:
        return request.translated([question], task="complete")
    return request.translated(common.conversation([Message("system", request.system or ""), question]))


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def _messages(given: list[_Message]) -> Iterator[Message]:
    """Calls need have no ids here, so a result belongs to the first unanswered call of its tool."""
    unanswered: list[ToolCall] = []
    for at, message in enumerate(given):
        calls = [
            common.tool_call(call.function.name, call.function.arguments, call.id or f"{at}.{index}", "messages")
            for index, call in enumerate(message.tool_calls or [])
        ]
        unanswered, call_id = list(calls) or unanswered, message.tool_call_id
        fitting = (call for call in unanswered if message.tool_name in (None, "", call.name))
        if message.role == "tool" and not call_id and (answered := next(fitting, None)):
            unanswered.remove(answered)
            call_id = answered.id
        images = tuple(common.image_from(each, "messages") for each in message.images or [])
        yield Message(message.role, message.content or "", images, tuple(calls), call_id)


class _OllamaWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, *, is_chat: bool) -> None:
        super().__init__()
        self._is_chat, self._began_s, self._calls = is_chat, time.perf_counter(), list[Json]()

    def add(self, piece: Piece) -> Iterable[Json]:
        if isinstance(piece, ToolCall):
            function = {"index": len(self._calls), "name": piece.name, "arguments": piece.arguments}
            self._calls.append({"id": f"call_{piece.id}", "function": function})
            return [self.line(calls=self._calls[-1:])]
        return [self.line(thinking=piece.text) if piece.kind == "thinking" else self.line(piece.text, piece.logprobs)]

    def end(self, outcome: Outcome) -> Iterable[Json]:
        return [self.line() | self._figures(outcome)]

    def fail(self, error: ApiError) -> Iterable[Json]:
        return [error_body(error)]

    def whole(self, outcome: Outcome) -> Json:
        return self.line(outcome.answer, self.logprobs, outcome.thinking, self._calls) | self._figures(outcome)

    def frame(self, event: Json) -> bytes:
        return one_line(event) + b"\n"

    def ping(self) -> bytes:
        return self.frame(self.line())

    def line(
        self, text: str = "", logprobs: Iterable[TokenLogprobs] = (), thinking: str = "", calls: Iterable[Json] = ()
    ) -> Json:
        line: Json = {"model": self.model, "created_at": datetime.datetime.now(datetime.UTC), "done": False}
        parts = {name: value for name, value in (("thinking", thinking), ("tool_calls", list(calls))) if value}
        line |= (
            {"message": {"role": "assistant", "content": text} | parts} if self._is_chat else {"response": text} | parts
        )
        return line | ({"logprobs": openai.logprob_list(logprobs, [])} if logprobs else {})

    def _figures(self, outcome: Outcome) -> Json:
        total_s, reading_s = time.perf_counter() - self._began_s, outcome.first_token_seconds or 0
        writing_s = outcome.output_tokens / outcome.tokens_per_second if outcome.tokens_per_second else 0
        return {
            "done": True,
            "done_reason": "length" if is_cut(outcome) else "stop",
            "total_duration": _nanoseconds(total_s),
            "load_duration": _nanoseconds(total_s - reading_s - writing_s),
            "prompt_eval_count": outcome.prompt_tokens,
            "prompt_eval_cached_count": outcome.reused_tokens,
            "prompt_eval_duration": _nanoseconds(reading_s),
            "eval_count": outcome.output_tokens,
            "eval_duration": _nanoseconds(writing_s),
        }


class _EmbedRequest(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class _EmbedWriter(Writer):
    def __init__(self, dimensions: int | None) -> None:
        super().__init__()
        self._dimensions, self._began_s = dimensions, time.perf_counter()

    def whole(self, outcome: Outcome) -> Json:
        return {
            "model": self.model,
            "embeddings": common.shortened(outcome.embeddings, self._dimensions),
            "total_duration": _nanoseconds(time.perf_counter() - self._began_s),
            "prompt_eval_count": outcome.prompt_tokens,
        }


def _embed(request: _EmbedRequest) -> Translated:
    question = Question(
        request.model, common.texts_to_embed(request.input), Options(task="embed", trim=request.truncate)
    )
    return Translated(question, _EmbedWriter(request.dimensions or None))


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


async def _chat(request: Request) -> Response:
    if not (body := await read_body(request, ChatRequest)).messages:
        return await _load_or_unload(request, body)
    return await answer(request, await off_loop(translate_chat, body))


async def _generate(request: Request) -> Response:
    if not (body := await read_body(request, GenerateRequest)).prompt and not body.images:
        return await _load_or_unload(request, body)
    return await answer(request, await off_loop(translate_generate, body))


async def _load_or_unload(request: Request, body: _Request) -> Response:
    """A request without any text loads its model, or with a `keep_alive` of zero unloads it."""
    gateway, unloads = gateway_of(request), body.keep_alive in (0, "0", "0s", "0m")
    await (gateway.unload if unloads else gateway.load)(body.model)
    (writer := _OllamaWriter(is_chat=isinstance(body, ChatRequest))).model = (await gateway.find(body.model)).name
    return json_response(writer.line() | {"done": True, "done_reason": "unload" if unloads else "load"})


ROUTES = [
    Route("/api/chat", _chat, methods=["POST"]),
    Route("/api/generate", _generate, methods=["POST"]),
    Route("/api/embed", answering(_EmbedRequest, _embed), methods=["POST"]),
    *ollama_models.ROUTES,
]
