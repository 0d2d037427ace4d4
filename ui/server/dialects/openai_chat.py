"""Translate OpenAI's chat completions."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from starlette.routing import Route

from engine.case import Image, Message, Outcome, TokenLogprobs, ToolCall
from ui.server.answering import answering
from ui.server.dialects import common, openai
from ui.server.errors import invalid, refuse_any, unsupported
from ui.server.gateway import Question
from ui.server.writer import Json, Piece, Translated, is_cut, new_id


class _ImageUrl(msgspec.Struct):
    url: str


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _ImageUrl | str = ""


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | bool | None = None
    strict: bool | None = None
    arguments: str | Json | None = None


class _Tool(msgspec.Struct):
    """A tool, a call of one, or the choice of one."""

    type: str | None = None
    id: str | None = None
    function: _Function | None = None

    def function_in(self, param: str) -> _Function:
        if self.type not in (None, "function"):
            raise unsupported(param, f"tools of the type '{self.type}'", "Describe each tool as a function.")
        if self.function is None:
            raise invalid(param, 'must be like {"type": "function", "function": {"name": …}}. Correct it.')
        return self.function


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(_Tool):
    allowed_tools: _Allowed | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _TemplateChoices(msgspec.Struct):
    enable_thinking: bool | None = None


class ChatRequest(openai.Sampled, kw_only=True):
    messages: list[_Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: openai.Format | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateChoices | None = None
    modalities: list[str] | None = None
    audio: Any = None
    functions: Any = None
    function_call: Any = None
    moderation: Any = None
    web_search_options: Any = None


def translate(request: ChatRequest) -> Translated:
    refuse_any(request, "audio", "moderation")
    if request.functions or request.function_call:
        raise unsupported("functions", step="Send them as tools.")
    if request.web_search_options is not None:
        raise unsupported("web_search_options")
    if set(request.modalities or ()) - {"text"}:
        raise unsupported("modalities", "other modalities than text")
    switch = (request.chat_template_kwargs or _TemplateChoices()).enable_thinking
    options = request.options(
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        json_schema=openai.schema_of(request.response_format, "response_format"),
        logprobs=request.top_logprobs or 0 if request.logprobs or request.top_logprobs else None,
        think=common.thinks(request.reasoning_effort if switch is None else switch),
        **_tool_options(request),
    )
    question = Question(request.model, common.conversation([_message(each) for each in request.messages]), options)
    return Translated(question, _ChatWriter(request.streams_usage, options.logprobs is not None), request.stream)


def _message(message: _Message) -> Message:
    texts, images, calls = list[str](), list[Image](), list[ToolCall]()
    for part in [_Part("text", message.content)] if isinstance(message.content, str) else message.content or []:
        if part.type in ("text", "refusal"):
            texts.append(part.text or part.refusal)
        elif part.type == "image_url":
            url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
            images.append(common.image_from(url, "messages", is_url=True))
        else:
            raise unsupported("messages", f"content of the type '{part.type}'", "Send text and images.")
    for call in message.tool_calls or []:
        function = call.function_in("messages")
        calls.append(common.tool_call(function.name, function.arguments, call.id or "", "messages"))
    role = "system" if message.role == "developer" else message.role
    return Message(role, "\n".join(texts), tuple(images), tuple(calls), message.tool_call_id)


def _tool_options(request: ChatRequest) -> Json:
    functions = (each.function_in("tools") for each in request.tools or [])
    tools = [common.tool(each.name, each.description, each.parameters, each.strict) for each in functions]
    choice, is_parallel = request.tool_choice, request.parallel_tool_calls
    if not isinstance(choice, _Choice):
        return common.tool_options(tools, choice, is_parallel=is_parallel)
    if allowed := choice.allowed_tools:
        names = [each.function_in("tool_choice").name for each in allowed.tools]
        return common.tool_options(tools if names else [], allowed.mode, names, is_parallel=is_parallel)
    return common.tool_options(tools, "required", [choice.function_in("tool_choice").name], is_parallel=False)


class _ChatWriter(openai.ChunkWriter):
    def __init__(self, streams_usage: bool, has_logprobs: bool) -> None:
        super().__init__()
        self._id, self._created, self._calls = new_id("chatcmpl-"), int(time.time()), list[Json]()
        self._streams_usage, self._has_logprobs = streams_usage, has_logprobs

    def begin(self) -> Iterable[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def add(self, piece: Piece) -> Iterable[Json]:
        if isinstance(piece, ToolCall):
            function = {"name": piece.name, "arguments": json.dumps(piece.arguments, ensure_ascii=False)}
            self._calls.append({"id": f"call_{piece.id}", "type": "function", "function": function})
            return [self._chunk({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})]
        if piece.kind == "thinking":
            return [self._chunk({"reasoning_content": piece.text})]
        return [self._chunk({"content": piece.text}, logprobs=self._logprobs(piece.logprobs))]

    def end(self, outcome: Outcome) -> Iterator[Json]:
        yield self._chunk({}, finish_reason=_finish_reason(outcome))
        if self._streams_usage:
            yield self._head("chat.completion.chunk") | {"choices": [], "usage": openai.usage_of(outcome)}

    def whole(self, outcome: Outcome) -> Json:
        message: Json = {
            "role": "assistant",
            "content": outcome.answer or (None if self._calls else ""),
            "refusal": None,
        }
        message |= {"reasoning_content": outcome.thinking} if outcome.thinking else {}
        message |= {"tool_calls": self._calls} if self._calls else {}
        choice = {"index": 0, "message": message, "logprobs": self._logprobs(self.logprobs)}
        choices = [choice | {"finish_reason": _finish_reason(outcome)}]
        return self._head("chat.completion") | {"choices": choices, "usage": openai.usage_of(outcome)}

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model}

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        usage = {"usage": None} if self._streams_usage else {}
        return self._head("chat.completion.chunk") | {"choices": [choice]} | usage

    def _logprobs(self, tokens: list[TokenLogprobs]) -> Json | None:
        return {"content": openai.logprob_list(tokens), "refusal": None} if self._has_logprobs else None


def _finish_reason(outcome: Outcome) -> str:
    return "length" if is_cut(outcome) else "tool_calls" if outcome.tool_calls else "stop"


ROUTES = [Route("/v1/chat/completions", answering(ChatRequest, translate), methods=["POST"])]
