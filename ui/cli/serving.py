"""Run the server in a terminal until it is told to stop, and print what it does."""

import asyncio
import sys
import time
from dataclasses import dataclass

from engine import inference
from engine.base import off_loop
from engine.case import Backend
from engine.events import BackgroundFailure, Event
from engine.service import Service
from ui.cli.backends import decide_backend
from ui.cli.output import print_json, warn, write
from ui.cli.running import on_ctrl_c
from ui.server.access import Access
from ui.server.gateway import Usual
from ui.server.listening import LocalServer
from ui.server.request_log import Entry, RequestLog

_QUIET_BEFORE_CHECK_S = 5.0


@dataclass(frozen=True)
class ServeOptions:
    """The options of `dmlchat serve`, as its help describes them."""

    host: str
    port: int
    api_key: str | None
    origins: tuple[str, ...]
    host_names: tuple[str, ...]
    model: str | None
    device: str
    context: int | None
    backend: Backend | None
    force: bool
    idle_minutes: float | None
    keep_prompts: bool
    verbose: bool
    as_json: bool


def run_server(options: ServeOptions) -> None:
    access = Access(options.host, options.port, options.api_key, options.origins, options.host_names)
    asyncio.run(_Serving(options).run(access))


class _Serving:
    def __init__(self, options: ServeOptions) -> None:
        self._options, self._service = options, Service(_print_failure)
        self._server: LocalServer
        self._check: asyncio.Task[None] | None = None

    async def run(self, access: Access) -> None:
        options, is_over = self._options, asyncio.Event()
        async with self._service as service:
            for problem in service.problems():
                warn(problem)
            usual = await off_loop(self._usual)
            minutes = service.settings.values.idle_minutes if options.idle_minutes is None else options.idle_minutes
            for host in service.hosts:
                host.unload_when_idle(minutes * 60 if minutes > 0 else None)
            self._server = server = LocalServer(service, access, lambda: usual, RequestLog(self._on_request))
            await server.start()
            try:
                with on_ctrl_c(is_over.set, also=("SIGTERM", "SIGBREAK")):
                    if usual.model:
                        await server.gateway.load(None)
                    self._announce(server.url)
                    await is_over.wait()
            finally:
                await server.stop()
                if self._check and self._check.cancel():
                    await asyncio.wait([self._check])

    def _usual(self) -> Usual:
        """Return what the options choose for every request. A missing device or model raises a UserError."""
        options, service = self._options, self._service
        service.device(options.device)
        model = service.library.find(options.model).name if options.model else None
        backend = options.backend or service.settings.values.backend
        return Usual(model, options.device, options.context, backend, options.force, options.keep_prompts)

    def _announce(self, url: str) -> None:
        if self._options.as_json:
            print_json({"url": url}, one_line=True)
        else:
            write(f"Listening on {url}\n")
            warn(f"Give {url}/v1 to OpenAI's clients, and {url} to Anthropic's and Ollama's. Ctrl+C stops the server.")

    def _on_request(self, entry: Entry) -> None:
        # A program that starts the server may never read this pipe, and a full one would block us.
        is_wanted = self._options.verbose or sys.stderr.isatty() or entry.state == "failed"
        if is_wanted and entry.seconds is not None:
            warn(_line(entry))
        if self._check and entry.state in ("waiting", "running"):
            self._check.cancel()
        elif (
            entry.state == "done" and (self._check is None or self._check.done()) and self._service.host.awaits_check()
        ):
            self._check = asyncio.create_task(self._check_in_a_pause())

    async def _check_in_a_pause(self) -> None:
        """Find out which backend `auto` should use on this GPU. The next request cancels this."""
        await asyncio.sleep(_QUIET_BEFORE_CHECK_S)
        if not self._server.gateway.is_busy:
            await decide_backend(self._service, limit_s=None)


def _line(entry: Entry) -> str:
    tokens = (
        entry.prompt_tokens and f"{entry.prompt_tokens} in ({entry.reused_tokens} cached), {entry.output_tokens} out"
    )
    parts = entry.route, entry.state, entry.model, entry.device, tokens, f"{entry.seconds:.2f} s", *entry.remarks
    return f"{time.strftime('%H:%M:%S', time.localtime(entry.arrived_at))} {' · '.join(str(x) for x in parts if x)}"


def _print_failure(event: Event) -> None:
    if isinstance(event, BackgroundFailure):
        warn(f"{inference.outcome_headline(event.outcome)}. {event.outcome.exit or event.outcome.error}")
