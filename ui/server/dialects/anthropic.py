"""Translate Anthropic's Messages API."""

import datetime
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine import prompt
from engine.base import off_loop
from engine.case import Image, Message, Outcome, ToolCall
from ui.server.answering import answering, entry_of, gateway_of, json_response, read_body
from ui.server.dialects import common
from ui.server.errors import ApiError, invalid, refuse_any, unsupported
from ui.server.gateway import Question
from ui.server.offers import Details
from ui.server.writer import Json, Piece, Translated, Writer, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"max_tokens": "max_tokens", "context": "model_context_window_exceeded", "stop_string": "stop_sequence"}
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Source(msgspec.Struct):
    type: str
    data: str = ""


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | str | None = None
    title: str | None = None
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | bool | None = None
    strict: bool | None = None


class _Choice(msgspec.Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: str


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(msgspec.Struct):
    format: _Format | None = None


class CountRequest(msgspec.Struct, kw_only=True):
    messages: list[_Message]
    model: str | None = None
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # its earlier place
    mcp_servers: Any = None
    container: Any = None


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: int
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None


def translate(request: MessageRequest) -> Translated:
    sampling = {name: getattr(request, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    return Translated(_question(request, stop=request.stop_sequences, **sampling), _MessageWriter(), request.stream)


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Agents look for these very words, and then shorten their conversation.
    start = "prompt is too long: {} tokens > {} maximum. ".format(*error.sizes) if error.sizes else ""
    return {"type": "error", "error": {"type": kind, "message": start + str(error)}}


def model_list(listing: list[Details]) -> Json:
    first, last = (listing[at].offer.name if listing else None for at in (0, -1))
    return {"data": [model_entry(each) for each in listing], "has_more": False, "first_id": first, "last_id": last}


def model_entry(details: Details) -> Json:
    name, created = details.offer.name, datetime.datetime.fromtimestamp(int(details.created_at), datetime.UTC)
    entry = {"type": "model", "id": name, "display_name": name, "created_at": created, "lifecycle": "active"}
    return entry | {"max_input_tokens": details.context}


def _question(request: CountRequest, **sampling: Any) -> Question:
    refuse_any(request, "mcp_servers", "container")
    if not request.messages:
        raise invalid("messages", "is empty. Give it a message.")
    if own := next((each.type for each in request.tools or [] if each.type not in (None, "custom")), None):
        raise unsupported("tools", f"tools of the type '{own}'", "Give each tool a name and an input_schema.")
    tools = [common.tool(each.name, each.description, each.input_schema, each.strict) for each in request.tools or []]
    choice = request.tool_choice or _Choice("auto")
    named, is_parallel = [choice.name] if choice.type == "tool" else [], not choice.disable_parallel_tool_use
    form = (request.output_config and request.output_config.format) or request.output_format
    options = common.options_from(
        think=request.thinking is not None and request.thinking.type != "disabled",
        json_schema=form.schema if form else None,
        **common.tool_options(tools, _CHOICES[choice.type], named, is_parallel=is_parallel and not named),
        **sampling,
    )
    system = [Message("system", *_content([block])) for block in _blocks(request.system)]
    turns = [message for each in request.messages for message in _messages(each)]
    return Question(request.model, common.conversation(system + turns), options)


def _blocks(content: str | list[_Block] | None) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _messages(message: _Message) -> Iterator[Message]:
    """Here the results of tools are blocks in the user's message, but a template takes each as a message."""
    calls, others, has_results = list[ToolCall](), list[_Block](), False
    for block in _blocks(message.content):
        if block.type == "tool_result":
            (text, images), has_results = _content(_blocks(block.content)), True
            yield Message("tool", f"Error: {text}" if block.is_error else text, images, tool_call_id=block.tool_use_id)
        elif block.type == "tool_use":
            calls.append(ToolCall(block.name, block.input or {}, block.id))
        elif block.type not in ("thinking", "redacted_thinking"):
            others.append(block)
    if others or calls or not has_results:
        yield Message(message.role, *_content(others), tuple(calls))


def _content(blocks: list[_Block]) -> tuple[str, tuple[Image, ...]]:
    texts, images = list[str](), list[Image]()
    for block in blocks:
        source = block.source if isinstance(block.source, _Source) else _Source("")
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "image":
            is_data = source.type == "base64"
            images.append(common.image_from(source.data if is_data else "", "messages", is_url=not is_data))
        elif block.type == "document" and source.type == "text":
            texts += [*filter(None, [block.title]), source.data]
        else:
            step = "Send text, images in Base64, and documents as plain text."
            raise unsupported("messages", f"such blocks of the type '{block.type}'", step)
    return "\n".join(texts), tuple(images)


class _MessageWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._id, self._blocks = new_id("msg_"), list[Json]()

    def begin(self) -> Iterable[Json]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message: Json = self._head() | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, ToolCall):
            yield from self._start({"type": "tool_use", "id": f"toolu_{piece.id}", "name": piece.name, "input": {}})
            self._blocks[-1]["input"] = piece.arguments
            delta = {"type": "input_json_delta", "partial_json": json.dumps(piece.arguments, ensure_ascii=False)}
        else:
            kind = "thinking" if piece.kind == "thinking" else "text"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._blocks[-1][kind] += piece.text
            delta = {"type": f"{kind}_delta", kind: piece.text}
        yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def end(self, outcome: Outcome) -> Iterator[Json]:
        yield from self._stop()
        yield {"type": "message_delta", "delta": _ending(outcome), "usage": _usage(outcome)}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterable[Json]:
        return [error_body(error)]

    def whole(self, outcome: Outcome) -> Json:
        return self._head() | {"content": self._blocks, **_ending(outcome), "usage": _usage(outcome)}

    def ping(self) -> bytes:
        return self.frame({"type": "ping"})

    def _head(self) -> Json:
        return {"id": self._id, "type": "message", "role": "assistant", "model": self.model}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _stop(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": len(self._blocks) - 1}] if self._blocks else []


def _ending(outcome: Outcome) -> Json:
    reason = _STOP_REASONS.get(outcome.finish_reason or "", "tool_use" if outcome.tool_calls else "end_turn")
    return {"stop_reason": reason, "stop_sequence": outcome.stop_string}


def _usage(outcome: Outcome) -> Json:
    """In this API, the tokens that came from the cache are not among the `input_tokens`."""
    return {
        "input_tokens": outcome.prompt_tokens - outcome.reused_tokens,
        "cache_read_input_tokens": outcome.reused_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": outcome.output_tokens,
    }


async def _count_tokens(request: Request) -> Response:
    question = await off_loop(_question, await read_body(request, CountRequest))
    try:
        count = (await gateway_of(request).clear(question, entry_of(request))).prompt_tokens
    except prompt.PromptTooLongError as error:
        count = error.needed
    return json_response({"input_tokens": count})


ROUTES = [
    Route("/v1/messages", answering(MessageRequest, translate), methods=["POST"]),
    Route("/v1/messages/count_tokens", _count_tokens, methods=["POST"]),
]
