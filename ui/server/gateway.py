"""Make a Case of what a request asks, and run it when its turn comes."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from engine import models, prompt
from engine.base import UserError, off_loop
from engine.case import Backend, Case, Message, ModelRef, Options, Outcome
from engine.inference import Choice, Delta, ModelHost, Reply
from engine.service import Service
from ui.server import errors
from ui.server.errors import ApiError
from ui.server.limits import QUEUE_LIMIT
from ui.server.offers import Details, Offer, all_offers, find_offer
from ui.server.request_log import Entry, RequestLog


@dataclass(frozen=True)
class Usual:
    """The server's choices for what a request does not name. The window gives chat's, so both share a loaded model."""

    model: str | None = None
    device: str = "auto"
    context: int | None = None
    backend: Backend = "auto"
    force: bool = False  # load `model` in spite of the check's warnings
    keeps_prompts: bool = False  # save each request as the last run, with its text


@dataclass(frozen=True)
class Question:
    """What a request asks, in the engine's terms."""

    model: str | None
    messages: list[Message]
    options: Options


@dataclass(frozen=True)
class Cleared:
    """A Case that is known to fit its model."""

    name: str
    case: Case
    prompt_tokens: int


class Gateway:
    """Hands each model host one request at a time. So a message in the window waits for at most that one."""

    def __init__(self, service: Service, usual: Callable[[], Usual], log: RequestLog) -> None:
        self.service, self._usual, self._log = service, usual, log
        self._turns = {host: asyncio.Lock() for host in service.hosts}
        self._measuring = asyncio.Semaphore(2)  # tokenising takes much memory
        self._admitted = 0
        self._replies: set[Reply] = set()
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return self._admitted > 0

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """Count a request against the queue's limit, from before its body is read until it has been answered."""
        if self._admitted >= QUEUE_LIMIT:
            message = f"{QUEUE_LIMIT} requests are running or waiting, which is the limit. Try again in a moment."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def listing(self) -> list[Details]:
        return [await self.details(offer) for offer in await off_loop(all_offers, self.service, self._usual().model)]

    async def find(self, name: str | None) -> Offer:
        return await off_loop(find_offer, self.service, name, self._usual().model)

    async def details(self, offer: Offer) -> Details:
        def read() -> Details:
            model, created_at = offer.model, 0.0
            with contextlib.suppress(OSError):
                created_at = model.path.stat().st_mtime
            return Details(offer, context, models.abilities_of(model.path), model.size_bytes, created_at)

        context = None
        with contextlib.suppress(UserError, OSError):
            context = await self._host_for(offer.embeds).context_of(Choice.of(self._case(offer, [], Options())))
        return await off_loop(read)

    async def clear(self, question: Question, entry: Entry) -> Cleared:
        """Find the model and count the prompt, so that a bad request is refused before any response begins."""
        offer = await self.find(question.model)
        entry.model, case = offer.name, self._case(offer, question.messages, question.options)
        async with self._measuring:
            entry.prompt_tokens = (await self._host_for(offer.embeds).measure(case)).prompt_tokens
        return Cleared(offer.name, case, entry.prompt_tokens)

    async def run(self, case: Case, entry: Entry, on_delta: Callable[[Delta], None]) -> Outcome:
        """Return the Outcome of a run that ended well, or raise its error. Cancelling this frees the model."""
        host, usual = self._host_for(case.options.task == "embed"), self._usual()
        force, is_private = usual.force and case.model.name == usual.model, not usual.keeps_prompts
        self._log.show(entry)
        async with self._turns[host]:
            if self._is_closed:
                raise errors.stopped()
            self._replies.add(reply := host.submit(case, force=force, is_private=is_private))
            entry.state, outcome = "running", None
            self._log.show(entry)
            try:
                async with reply:
                    async for delta in reply:
                        on_delta(delta)
                    outcome = await reply.outcome
            finally:
                self._replies.discard(reply)
                entry.take_figures(reply.case_as_it_ran(), outcome or reply.so_far(), is_private=is_private)
        if failure := errors.failure_of(outcome):
            raise failure
        return outcome

    async def load(self, name: str | None) -> None:
        """Begin to load a model, unless that would unload one which is answering."""
        offer, usual = await self.find(name), self._usual()
        if not (host := self._host_for(offer.embeds)).replies:
            choice = Choice.of(self._case(offer, [], Options()))
            host.preload(dataclasses.replace(choice, force=usual.force and offer.model.name == usual.model))

    async def unload(self, name: str | None) -> None:
        """Unload a model, unless it is answering."""
        offer = await self.find(name)
        if not (host := self._host_for(offer.embeds)).replies:
            await host.release(offer.model.name)

    def close(self) -> None:
        """End the requests that run or wait, each with an error. Chat's replies go on."""
        self._is_closed = True
        for reply in self._replies:
            reply.cancel()

    def _host_for(self, embeds: bool) -> ModelHost:
        return self.service.embedder if embeds else self.service.host

    def _case(self, offer: Offer, messages: list[Message], options: Options) -> Case:
        usual = self._usual()
        if not offer.embeds:
            options = replace(options, context=options.context or usual.context, trim=False)
            options = prompt.with_speed_settings(options, self.service.settings.values)
        return Case(
            backend="auto" if offer.embeds else usual.backend,
            device=usual.device,
            model=ModelRef(offer.model.name),
            adapter=offer.adapter,
            options=options,
            messages=messages,
        )
