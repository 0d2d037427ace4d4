"""Get the whole answer to one turn: look up its passages, run the model, and run its tool calls until it is done.

Each run of the model is an ordinary Case, so any of them can be explained, reported and replayed.
"""

from __future__ import annotations  # so that the index and the tools are imported only by a chat that uses them

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine.base.errors import UserError, describe
from engine.case import Case, Outcome
from engine.chats.branches import Tree
from engine.chats.grounding import Room, ground
from engine.chats.records import ChatSettings, ToolRound, ToolUse, Turn
from engine.chats.tools.toolbox import Approver, Offer, Toolbox, shortened
from engine.events import Progress, ProgressEnded
from engine.inference.host import ModelHost
from engine.inference.outcome_builder import refused_outcome
from engine.inference.reply import Delta, Reply, TextDelta
from engine.prompt.thinking import with_opening_tag

if TYPE_CHECKING:
    from engine.chats.documents.finder import Finder

MOST_ROUNDS, MOST_CALLS_IN_A_ROUND = 10, 16
_SHORTEST_RESULT_CHARACTERS = 100


@dataclass(frozen=True)
class Aids:
    """What a reply can use besides the model. The first two return parts that are built when they are first needed."""

    finder: Callable[[], Finder]
    toolbox: Callable[[], Toolbox]
    approve: Approver | None = None  # asks the user about a tool call; without it, every call is declined
    report: Callable[[Progress | ProgressEnded], None] = lambda _: None  # follows the work between the runs


@dataclass(frozen=True)
class TurnChanged:
    """The turn's sources or its tool calls have changed. After a round of calls, its reply starts anew."""


Change = Delta | TurnChanged


class _StoppedError(Exception):
    pass


class Answerer:
    """Writes into `turn`, which is in `tree`. Of `settings`, it uses only the collections and the tool servers."""

    def __init__(
        self,
        host: ModelHost,
        tree: Tree,
        turn: Turn,
        settings: ChatSettings,
        aids: Aids | None,
        *,
        force: bool = False,
        is_private: bool = False,
        runtime: str | None = None,
    ) -> None:
        self.reply: Reply | None = None  # of the latest run
        self.written: list[str] = []  # all that the model wrote in each run, its calls included
        self._host, self._tree, self._turn, self._settings, self._aids = host, tree, turn, settings, aids
        self._force, self._is_private, self._runtime = force, is_private, runtime
        self._room, self._offer, self._notices = Room(host, self.case), Offer({}, {}), list[str]()
        self._errand: asyncio.Future[object] | None = None
        self._is_cancelled = False
        self._tell: Callable[[Change], object] = lambda _: None

    def case(self) -> Case:
        return replace(self._tree.case(self._turn), runtime=self._runtime)

    def cancel(self) -> None:
        """Stop whatever is under way. `run` then returns with the text so far."""
        self._is_cancelled = True
        if self._errand:
            self._errand.cancel()
        if self.reply:
            self.reply.cancel()

    async def run(self, on_change: Callable[[Change], object]) -> Outcome:
        """Return the Outcome of the last run. If the first cannot start, its error is raised."""
        turn, self._tell, outcome = self._turn, on_change, Outcome(model=self._turn.request.model)
        rounds_before = len(turn.rounds)
        try:
            if self._aids and self._needs_preparing():
                await self._between_runs(self._prepare(self._aids))
            outcome = await self._run_model()
            while self._aids and outcome.tool_calls and outcome.status == "ok" and outcome.finish_reason != "stopped":
                calls = self._begin_round(outcome)
                if len(turn.rounds) - rounds_before > MOST_ROUNDS:
                    self._notices.append(f"The model was stopped after {MOST_ROUNDS} rounds of tool calls, the limit.")
                    break
                await self._between_runs(self._run_calls(self._aids, calls))
                outcome = await self._run_model()
        except _StoppedError:
            outcome = replace(outcome, finish_reason="stopped")
        except (UserError, OSError) as error:
            if len(turn.rounds) == rounds_before:
                raise
            outcome = refused_outcome(describe(error), turn.request.model)  # the calls have run, so the turn stays
        finally:
            for call in (call for call in turn.calls if call.state in ("waiting", "running")):
                call.result = "The call was " + ("stopped." if call.state == "running" else "not run.")
                call.state = "failed"
                self._tell(TurnChanged())
        turn.outcome = replace(outcome, notices=[*self._notices, *outcome.notices])
        return turn.outcome

    async def _between_runs(self, work: Awaitable[object]) -> None:
        assert self._aids
        self._errand = errand = asyncio.ensure_future(work)
        try:
            if not self._is_cancelled:
                await asyncio.wait([errand])
        finally:
            errand.cancel()
            await asyncio.wait([errand])
            self._aids.report(ProgressEnded())
        if errand.cancelled():
            raise _StoppedError
        errand.result()

    def _needs_preparing(self) -> bool:
        files = (file for each in self._tree.branch_to(self._turn) for file in each.attachments)
        return bool(self._settings.tool_servers or self._settings.collections or any(file.text for file in files))

    async def _prepare(self, aids: Aids) -> None:
        turn = self._turn
        if names := self._settings.tool_servers:
            aids.report(Progress("Starting the tool servers"))
            self._offer = await aids.toolbox().offer(names)
            self._notices += self._offer.problems.values()
            turn.request = turn.request.with_options(
                replace(turn.request.options, tools=self._offer.as_options() or None)
            )
        if turn.origin != "continued":
            earlier, names = self._tree.branch_to(turn)[:-1], self._settings.collections
            self._notices += await ground(turn, earlier, names, aids.finder, self._room, aids.report)
        if turn.sources:
            self._tell(TurnChanged())

    async def _run_model(self) -> Outcome:
        turn, start = self._turn, len(self._turn.reply)

        def show(text: str) -> None:
            if more := text[len(turn.reply) - start :]:
                turn.reply += more
                self._tell(TextDelta(more))

        self.reply = self._host.submit(self.case(), force=self._force, is_private=self._is_private)
        async with self.reply as reply:
            if self._is_cancelled:
                reply.cancel()
            async for delta in reply:
                if not isinstance(delta, TextDelta):
                    self._tell(delta)
                    continue
                turn.outcome = so_far = reply.so_far()
                show(_before_calls(so_far) if self._offer.tools else turn.reply[start:] + delta.text)
            outcome = await reply.outcome
        turn.outcome = outcome
        self.written.append(outcome.text)
        if self._offer.tools:
            show(_before_calls(outcome) if outcome.tool_calls else outcome.text)
        return outcome

    def _begin_round(self, outcome: Outcome) -> tuple[ToolUse, ...]:
        turn, calls = self._turn, tuple(map(self._offer.use_of, outcome.tool_calls[:MOST_CALLS_IN_A_ROUND]))
        said = with_opening_tag(turn.reply, outcome.began_in_thinking)
        turn.rounds, turn.reply, turn.kept_characters = (*turn.rounds, ToolRound(said, calls)), "", 0
        self._tell(TurnChanged())
        return calls

    async def _run_calls(self, aids: Aids, calls: tuple[ToolUse, ...]) -> None:
        for call in (call for call in calls if call.state == "waiting"):
            server = self._offer.tools[call.called_as].server
            await aids.toolbox().run(call, server, aids.approve, lambda: self._tell(TurnChanged()))
            self._tell(TurnChanged())
        await self._fit_results(calls)

    async def _fit_results(self, calls: tuple[ToolUse, ...]) -> None:
        """Shorten the longest result until the turn fits the context."""
        whole = {call: call.result for call in calls}
        kept = {call: len(call.result) for call in calls}
        while await self._room.spare_tokens() < 0:
            if kept[longest := max(calls, key=kept.__getitem__)] <= _SHORTEST_RESULT_CHARACTERS:
                break
            kept[longest] = kept[longest] * 2 // 3
            longest.result = shortened(whole[longest], kept[longest])
        self._tell(TurnChanged())


def _before_calls(outcome: Outcome) -> str:
    """Return a reply's text as far as it is thinking and answer, which is without what is or may become a call."""
    end = 0
    for part in outcome.thinking, outcome.answer:
        with contextlib.suppress(ValueError):  # it is in several pieces, around a call
            end = outcome.text.index(part, end) + len(part)
    return outcome.text[:end]
