"""Translate the requests of OpenAI's Responses API, and remember their conversations for `previous_response_id`."""

import threading
from typing import Any, Literal

import msgspec
from starlette.routing import Route

from engine.case import Image, Message, Outcome
from ui.server.answering import answering
from ui.server.dialects import common, openai
from ui.server.dialects.response_writer import ResponseWriter
from ui.server.errors import ApiError, invalid, refuse_any, unsupported
from ui.server.gateway import Question
from ui.server.writer import Json, Translated

MOST_REMEMBERED, REMEMBERED_BYTES = 64, 64 * 2**20


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(msgspec.Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    name: str = ""
    call_id: str = ""
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | bool | None = None
    strict: bool | None = None

    def name_in(self, param: str) -> str:
        if self.type != "function":
            raise unsupported(param, f"tools of the type '{self.type}'", "It runs no tools itself, so use functions.")
        if not self.name:
            raise invalid(param, 'must be like {"type": "function", "name": …}. Correct it.')
        return self.name


class _Choice(_Tool):
    mode: Literal["auto", "required"] = "auto"
    tools: tuple[_Tool, ...] = ()


class _Text(msgspec.Struct):
    format: openai.Format | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponseRequest(openai.Sampled, kw_only=True):
    input: str | tuple[_Item, ...] = ()
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Json | None = None
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None


class Responses:
    """The route, with the latest conversations. They are in memory only, and end with the server."""

    def __init__(self) -> None:
        self.routes = [Route("/v1/responses", answering(ResponseRequest, self.translate), methods=["POST"])]
        self._remembered: dict[str, tuple[list[Message], int]] = {}  # each with its size, the oldest first
        self._lock = threading.Lock()  # as requests are translated on threads

    def translate(self, request: ResponseRequest) -> Translated:
        def remember(response_id: str, outcome: Outcome) -> None:
            calls = tuple(msgspec.structs.replace(call, id=f"call_{call.id}") for call in outcome.tool_calls)
            if request.store is not False:
                self._remember(response_id, [*turns, Message("assistant", outcome.answer, tool_calls=calls)])

        refuse_any(request, "background", "conversation", "prompt", "moderation")
        items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
        turns = self._recall(request.previous_response_id) + [
            _message(each) for each in items if each.type != "reasoning"
        ]
        wants_logprobs = request.top_logprobs or "message.output_text.logprobs" in (request.include or ())
        options = request.options(
            max_tokens=request.max_output_tokens,
            json_schema=openai.schema_of(request.text.format if request.text else None, "text.format"),
            logprobs=request.top_logprobs or 0 if wants_logprobs else None,
            think=common.thinks(request.reasoning.effort if request.reasoning else None),
            **_tool_options(request),
        )
        messages = common.conversation([Message("system", request.instructions or ""), *turns], "input")
        writer = ResponseWriter(_repeated(request), remember)
        return Translated(Question(request.model, messages, options), writer, request.stream)

    def _recall(self, response_id: str | None) -> list[Message]:
        with self._lock:
            if response_id and response_id not in self._remembered:
                message = (
                    f"The response '{response_id[:100]}' was not found. This server remembers only its last "
                    f"{MOST_REMEMBERED}, until it stops. Send the whole conversation as input."
                )
                raise ApiError(400, message, "previous_response_not_found", "previous_response_id")
            return self._remembered[response_id][0] if response_id else []

    def _remember(self, response_id: str, messages: list[Message]) -> None:
        size = sum(len(each.content) + sum(len(image.data) for image in each.images) for each in messages)
        with self._lock:
            (kept := self._remembered)[response_id] = messages, size
            while len(kept) > MOST_REMEMBERED or sum(size for _, size in kept.values()) > REMEMBERED_BYTES:
                del kept[next(iter(kept))]


def _message(item: _Item) -> Message:
    if item.type == "function_call":
        return Message(
            "assistant", "", tool_calls=(common.tool_call(item.name, item.arguments, item.call_id, "input"),)
        )
    if item.type == "function_call_output":
        return Message("tool", *_content(item.output), tool_call_id=item.call_id)
    if item.type not in (None, "message") or item.role is None:
        step = "Send messages with a role, function calls and their outputs, each in full."
        raise unsupported("input", f"items of the type '{item.type}'", step)
    return Message("system" if item.role == "developer" else item.role, *_content(item.content))


def _content(content: str | list[_Part] | None) -> tuple[str, tuple[Image, ...]]:
    texts, images = list[str](), list[Image]()
    for part in [_Part("input_text", content)] if isinstance(content, str) else content or []:
        if part.type in ("input_text", "output_text", "text", "refusal"):
            texts.append(part.text or part.refusal)
        elif part.type == "input_image":
            images.append(common.image_from(part.image_url or "", "input", is_url=True))
        else:
            raise unsupported("input", f"content of the type '{part.type}'", "Send text and images.")
    return "\n".join(texts), tuple(images)


def _tool_options(request: ResponseRequest) -> Json:
    tools = [
        common.tool(each.name_in("tools"), each.description, each.parameters, each.strict)
        for each in request.tools or []
    ]
    choice, is_parallel = request.tool_choice, request.parallel_tool_calls
    if not isinstance(choice, _Choice):
        return common.tool_options(tools, choice, is_parallel=is_parallel)
    if choice.type == "allowed_tools":
        names = [each.name_in("tool_choice") for each in choice.tools]
        return common.tool_options(tools if names else [], choice.mode, names, is_parallel=is_parallel)
    return common.tool_options(tools, "required", [choice.name_in("tool_choice")], is_parallel=False)


def _repeated(request: ResponseRequest) -> Json:
    """Return the fields that a response repeats from its request."""
    names = "instructions", "max_output_tokens", "temperature", "top_p", "previous_response_id"
    choice: Any = request.tool_choice or "auto"
    if isinstance(choice, _Choice):
        allowed = {"mode": choice.mode, "tools": [{"type": each.type, "name": each.name} for each in choice.tools]}
        choice = {"type": choice.type} | ({"name": choice.name} if choice.name else allowed)
    return {name: getattr(request, name) for name in names} | {
        "tools": request.tools or [],
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "metadata": request.metadata or {},
        "truncation": "disabled",
    }
