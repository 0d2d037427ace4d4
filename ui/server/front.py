"""The server's ASGI app: check who asks, find the route, list the request, and write any error in its dialect."""

import contextlib
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ui.server.access import Access
from ui.server.answering import StreamFailedError, entry_of, gateway_of, json_response
from ui.server.dialects import anthropic, ollama, openai, openai_chat, openai_completions
from ui.server.dialects.openai_responses import Responses
from ui.server.errors import ApiError, as_api_error
from ui.server.gateway import Gateway
from ui.server.request_log import Entry, RequestLog

# Clients send a request again after these statuses. That helps with a full queue, but would repeat a crash.
_RETRY_HEADERS = {429: {"retry-after": "1"}, 500: {"x-should-retry": "false"}, 503: {"x-should-retry": "false"}}


class Front:
    def __init__(self, access: Access, gateway: Gateway, log: RequestLog) -> None:
        self._access, self._gateway, self._log = access, gateway, log
        routes = [
            Route("/", _greet),
            Route("/v1/models", _list_models),
            Route("/v1/models/{name:path}", _show_model),
            *openai.ROUTES,
            *openai_chat.ROUTES,
            *openai_completions.ROUTES,
            *Responses().routes,
            *anthropic.ROUTES,
            *ollama.ROUTES,
        ]
        self._router = Router(routes, redirect_slashes=False)
        self._with_cors = CORSMiddleware(
            self._serve, access.plain_origins, ["GET", "POST"], ["*"], allow_private_network=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def check() -> None:
            self._access.check_sender(request.headers)
            await self._with_cors(scope, receive, send)

        scope["app"] = self  # so that the router raises its errors, and does not write them itself
        request = Request(scope, receive)
        request.state.gateway, request.state.entry = self._gateway, Entry(scope["path"][:100])
        await self._reporting(check, request, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def route() -> None:
            self._access.check_key(request.headers)
            with self._gateway.admitting() if request.method == "POST" else contextlib.nullcontext():
                await self._router(scope, receive, send)
            if (entry := entry_of(request)).state == "running":  # one that ran no model is not worth a row
                entry.end("done")
                self._log.show(entry)

        request = Request(scope, receive)
        await self._reporting(route, request, send)

    async def _reporting(self, step: Callable[[], Awaitable[None]], request: Request, send: Send) -> None:
        """Take a step, and if it fails, tell the client and the log."""
        entry = entry_of(request)
        try:
            await step()
        except ClientDisconnect:
            entry.end("cancelled")
            self._log.show(entry)
        except StreamFailedError as failed:
            self._note(entry, failed.error)
        except Exception as problem:
            error = _no_route(problem, request) if isinstance(problem, HTTPException) else as_api_error(problem)
            self._note(entry, error)
            shape = ollama if entry.route.startswith("/api/") else anthropic if _is_anthropic(request) else openai
            response = json_response(shape.error_body(error), error.status, _RETRY_HEADERS.get(error.status))
            await response(request.scope, request.receive, send)

    def _note(self, entry: Entry, error: ApiError) -> None:
        entry.status = error.status
        entry.remarks.insert(0, str(error))
        entry.end("refused" if error.status < 500 else "cancelled" if error.code == "stopped" else "failed")
        self._log.show(entry)


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.scope["path"].startswith("/v1/messages")


def _no_route(problem: HTTPException, request: Request) -> ApiError:
    route = f"{request.method} {entry_of(request).route}"
    step = "Check the method, and the address: OpenAI's clients need it with /v1 at its end, and the others without."
    return ApiError(problem.status_code, f"This server has no route {route}. {step}", "unknown_url")


async def _greet(_: Request) -> Response:
    """Ollama's clients ask here whether the server is up."""
    return PlainTextResponse("DML Chat is running")


async def _list_models(request: Request) -> Response:
    listing = await gateway_of(request).listing()
    return json_response((anthropic if _is_anthropic(request) else openai).model_list(listing))


async def _show_model(request: Request) -> Response:
    gateway = gateway_of(request)
    details = await gateway.details(await gateway.find(request.path_params["name"]))
    return json_response((anthropic if _is_anthropic(request) else openai).model_entry(details))
