"""Read a request's body, run what it asks, and send the response whole or as a stream, while the client is there."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.base import format_bytes, off_loop
from engine.case import Outcome, TokenLogprobs, ToolCall
from engine.inference import AnswerDelta, Delta, ThinkingDelta
from ui.server import limits
from ui.server.errors import ApiError, as_api_error
from ui.server.gateway import Cleared, Gateway
from ui.server.request_log import Entry
from ui.server.writer import Json, Piece, Text, Translated, Writer

Body = TypeVar("Body", bound=msgspec.Struct)
T = TypeVar("T")


class StreamFailedError(Exception):
    """A stream ended with `error`, which the client has been told already."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.state.gateway
    return gateway


def entry_of(request: Request) -> Entry:
    entry: Entry = request.state.entry
    return entry


def json_response(document: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")


async def read_body(request: Request, kind: type[Body]) -> Body:
    """Return a request's JSON as `kind`, whatever its Content-Type says. Fields that `kind` lacks are ignored."""
    limit, data = limits.BODY_LIMIT_BYTES, bytearray()
    too_large = ApiError(413, f"The request is larger than the limit of {format_bytes(limit)}. Send less.", "too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_S):
            async for chunk in request.stream():
                if len(data) + len(chunk) > limit:
                    raise too_large
                data += chunk
    except TimeoutError:
        raise ApiError(408, f"The request's body took over {limits.BODY_TIMEOUT_S:g} s. Send it again.") from None
    return await off_loop(_decode, data, kind)


def answering(kind: type[Body], translate: Callable[[Body], Translated]) -> Callable[[Request], Awaitable["Answer"]]:
    """Return the endpoint for a route whose requests each run one Case."""

    async def endpoint(request: Request) -> Answer:
        return await answer(request, await off_loop(translate, await read_body(request, kind)))

    return endpoint


async def answer(request: Request, translated: Translated) -> "Answer":
    gateway, entry = gateway_of(request), entry_of(request)
    return Answer(gateway, entry, await gateway.clear(translated.question, entry), translated)


class Answer(Response):
    """A response that runs its Case while it is sent, and stops that if the client leaves."""

    def __init__(self, gateway: Gateway, entry: Entry, cleared: Cleared, translated: Translated) -> None:
        self._gateway, self._entry, self._cleared = gateway, entry, cleared
        self._writer, self._streams = translated.writer, translated.streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams:
            error = await _while_connected(self._stream(send), receive)
            await send({"type": "http.response.body"})
            if error:
                raise StreamFailedError(error)
        else:
            outcome = await _while_connected(self._run(lambda _: None), receive)
            await json_response(await off_loop(self._writer.whole, outcome))(scope, receive, send)

    async def _run(self, on_event: Callable[[Json], None]) -> Outcome:
        def emit(events: Iterable[Json]) -> None:
            for event in events:
                on_event(event)

        writer = self._writer
        pieces = _Pieces(writer, lambda piece: emit(writer.add(piece)))
        emit(writer.open(self._cleared))
        outcome = await self._gateway.run(self._cleared.case, self._entry, pieces.take)
        pieces.finish(outcome)
        emit(writer.end(outcome))
        return outcome

    async def _stream(self, send: Send) -> ApiError | None:
        """Return the error that ended the stream, if any.

        The run has a task of its own, so that a client which reads slowly does not keep the model.
        """
        writer, unsent, has_news = self._writer, list[bytes](), asyncio.Event()

        def queue(event: Json) -> None:
            unsent.append(writer.frame(event))
            has_news.set()

        async def flush(more: bytes = b"") -> None:
            has_news.clear()
            data, unsent[:] = b"".join(unsent) + more, []
            await send({"type": "http.response.body", "body": data, "more_body": True})

        headers = [(b"content-type", f"{writer.media_type}; charset=utf-8".encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        (running := asyncio.create_task(self._run(queue))).add_done_callback(lambda _: has_news.set())
        try:
            while not running.done():
                try:
                    async with asyncio.timeout(limits.PING_INTERVAL_S):
                        await has_news.wait()
                except TimeoutError:
                    unsent.append(writer.ping())
                await flush()
        finally:
            await _end(running)
        if isinstance(problem := running.exception(), Exception):
            error = as_api_error(problem)
            await flush(b"".join(map(writer.frame, writer.fail(error))))
            return error
        await flush(writer.last_bytes)
        return None


class _Pieces:
    """Gives each part of the answer the log-probabilities of the tokens that it came from."""

    def __init__(self, writer: Writer, on_piece: Callable[[Piece], None]) -> None:
        self._writer, self._on_piece = writer, on_piece
        self._waiting: list[TokenLogprobs] = []

    def take(self, delta: Delta) -> None:
        match delta:
            case TokenLogprobs():
                self._waiting.append(delta)
            case AnswerDelta(text):
                self._answer(text)
            case ThinkingDelta() | ToolCall():
                self._waiting = []
                self._on_piece(delta if isinstance(delta, ToolCall) else Text("thinking", delta.text, []))

    def finish(self, outcome: Outcome) -> None:
        if self._waiting and outcome.answer == outcome.text and not outcome.stop_string:  # the start of a character
            self._answer("")

    def _answer(self, text: str) -> None:
        logprobs, self._waiting = self._waiting, []
        self._writer.logprobs += logprobs
        self._on_piece(Text("answer", text, logprobs))


def _decode(data: bytearray, kind: type[Body]) -> Body:
    try:
        msgspec.json.encode(document := json.loads(data))  # which refuses half of a surrogate pair
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        field = str(error).partition("`$.")[2].rstrip("`") or None
        raise ApiError(
            400, f"The request is not valid: {str(error)[:300]}. Correct it.", "invalid_value", field
        ) from None
    except ValueError as error:
        raise ApiError(400, f"The request's body is not valid JSON in UTF-8 ({error}). Correct it.") from None


async def _while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Return the result of `work`, or cancel it and raise a ClientDisconnect if the client leaves first."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        await _end(working)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _end(task: asyncio.Task[Any]) -> None:
    if task.cancel():
        await asyncio.wait([task])
    if not task.cancelled():
        task.exception()  # which asyncio would otherwise log as lost
