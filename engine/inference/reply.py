"""A caller's handle on the run of one Case: it streams the text, can be cancelled, and ends in an Outcome."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

from engine.case import Case, Outcome
from engine.events import Progress, ProgressEnded
from engine.inference.execution import Execution
from engine.inference.following import Part
from engine.inference.outcome_builder import as_it_ran
from engine.prompt.reply_parts import AnswerDelta as AnswerDelta
from engine.prompt.reply_parts import ThinkingDelta as ThinkingDelta


@dataclass(frozen=True)
class TextDelta:
    """The next part of the reply's text, in whole characters."""

    text: str


Delta = Progress | ProgressEnded | TextDelta | Part  # the text comes as it was written, and once more in its parts


class Reply:
    """What `ModelHost.submit` returns. It belongs to the caller, and nothing done with it affects another reply.

        async with host.submit(case) as reply:
            async for delta in reply:
                ...
            outcome = await reply.outcome

    The run goes on whether or not anybody reads the deltas. Leaving the `async with` block early cancels it.
    """

    def __init__(self, case: Case, execution: Execution, is_errand: bool = False) -> None:
        self.case, self.execution, self.is_errand = case, execution, is_errand
        self.has_begun = False  # False while it waits for the replies before it
        self._deltas: asyncio.Queue[Delta | None] = asyncio.Queue()
        self._error: Exception | None = None
        self._work: asyncio.Task[None]
        self._ending: asyncio.Task[Outcome]
        execution.on_part = self.deliver

    @property
    def outcome(self) -> Awaitable[Outcome]:
        """Await this for the Outcome, however badly the model or the worker failed.

        It raises a UserError instead if the request itself was wrong: an unknown name, an adapter that does not fit,
        or a message that is too long. Cancelling the task that waits here does not cancel the reply.
        """
        return asyncio.shield(self._ending)

    def so_far(self) -> Outcome:
        """Return the text and the figures as they stand now."""
        return self.execution.builder.build()

    def case_as_it_ran(self) -> Case:
        """Return the Case with the backend and the context that were chosen for it."""
        return as_it_ran(self.case, self.execution.builder)

    def cancel(self) -> None:
        """Stop this reply, whether it is waiting or running. Its Outcome keeps the text so far, marked "stopped"."""
        if not self._work.cancelling():  # a second cancel would cut the worker's time to answer the first
            self._work.cancel()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        """Yield each delta once, and end when the Outcome is ready."""
        while delta := await self._deltas.get():
            yield delta
        self._deltas.put_nowait(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await asyncio.wait([self._ending])
        if not self._ending.cancelled():
            self._ending.exception()  # a caller that has left needs no error, and asyncio would log it as lost

    # The rest is for the host.

    def start(
        self, work: asyncio.Task[None], conclude: Callable[[], Coroutine[Any, Any, Outcome]]
    ) -> asyncio.Task[Outcome]:
        """Tie the reply to the task that runs it. `conclude` makes the Outcome afterwards, and is never cancelled."""

        async def end() -> Outcome:
            await asyncio.wait([work])
            if self._error:
                raise self._error
            if work.cancelled():
                self.execution.builder.finish_reason = "stopped"
            else:
                work.result()
            return await conclude()

        self._work, self._ending = work, asyncio.create_task(end())
        self._ending.add_done_callback(lambda _: self._deltas.put_nowait(None))
        return self._ending

    def deliver(self, delta: Delta) -> None:
        self._deltas.put_nowait(delta)

    def abort(self, error: Exception) -> None:
        """Stop the reply, and have `outcome` raise `error`."""
        self._error = self._error or error
        self.cancel()
