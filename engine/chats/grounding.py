"""Decide which of a turn's attachments go in whole, and find the passages that stand in for the rest."""

from __future__ import annotations  # so that the index and numpy are imported only by a chat that searches

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine import prompt
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.case import Case
from engine.chats.branches import turns_left_out
from engine.chats.records import Turn
from engine.inference.host import ModelHost

if TYPE_CHECKING:
    from engine.chats.documents.finder import Finder

MOST_PASSAGES = 5
_TOKENS_FOR_PASSAGES = 1000
_FOLLOW_UP_WORDS = 6  # a message this short, such as "And in 2025?", is looked up together with the one before it


class Room:
    """Measures a turn's prompt as it stands. `case` returns the turn's Case."""

    def __init__(self, host: ModelHost, case: Callable[[], Case]) -> None:
        self._host, self._case = host, case

    async def spare_tokens(self) -> int:
        """Return how many more tokens the turn could have if every earlier one were left out. Too many are negative."""
        case = self._case()
        start = max(at for at, message in enumerate(case.messages) if message.role == "user")
        alone = [each for at, each in enumerate(case.messages) if at >= start or each.role == "system"]
        try:
            measure = await self._host.measure(replace(case, messages=alone, options=replace(case.options, trim=False)))
            tokens, context = measure.prompt_tokens, measure.context
        except prompt.PromptTooLongError as error:
            tokens, context = error.needed, error.context
        except (UserError, OSError):  # the run will say what is wrong, and offer its fixes
            return _TOKENS_FOR_PASSAGES
        return prompt.room_for_prompt(context, case.options.max_tokens) - tokens

    async def messages_left_out(self) -> int:
        try:
            return (await self._host.measure(self._case())).left_out
        except (UserError, OSError):
            return 0


async def ground(
    turn: Turn,
    earlier: Sequence[Turn],
    collections: Sequence[str],
    finder: Callable[[], Finder],
    room: Room,
    report: Reporter,
) -> list[str]:
    """Set a turn's `searched` and `sources`, and return notices.

    The search covers the collections, and each text of the branch that the model does not see whole: those that were
    too long, and those of turns that have fallen out of the context.
    """
    await _choose_searched(turn, room, is_searching=bool(collections) or any(each.searched for each in earlier))
    notices, files = list[str](), None
    while files != (files := await _unseen(turn, earlier, room, files or [])) and (files or collections):
        searcher, chosen, notices = await off_loop(finder), [], []
        for name in collections:
            try:
                chosen.append(await off_loop(searcher.collections.find, name))
            except UserError as error:
                notices.append(str(error))
        found = await searcher.find(_query(turn, earlier), chosen, files, turn.request.device, report, MOST_PASSAGES)
        turn.sources, notices = tuple(found.sources), notices + found.notices
        while turn.sources[1:] and await room.spare_tokens() < 0:
            turn.sources = turn.sources[:-1]
        if chosen and not turn.sources:
            notices.append(f"Nothing in {', '.join(each.name for each in chosen)} matches the message.")
    if names := ", ".join(turn.attachments[place].name for place in turn.searched):
        notices.append(
            f"The context has no room for all of {names}, so the model got only the passages that suit best."
        )
    return notices


async def _choose_searched(turn: Turn, room: Room, *, is_searching: bool) -> None:
    """Take the longest texts out of the message, until the rest of it fits."""
    places = [place for place, file in enumerate(turn.attachments) if file.image is None]
    for place in sorted(places, key=lambda place: -len(turn.attachments[place].text)):
        if await room.spare_tokens() >= (_TOKENS_FOR_PASSAGES if is_searching or turn.searched else 0):
            return
        turn.searched = tuple(sorted((*turn.searched, place)))


async def _unseen(
    turn: Turn, earlier: Sequence[Turn], room: Room, known: list[prompt.Attachment]
) -> list[prompt.Attachment]:
    """Return `known` and the further texts that the model would not see. Passages can push more turns out."""
    has_files = any(each.attachments for each in earlier)
    left_out = await room.messages_left_out() if has_files else 0
    gone = turns_left_out(earlier, left_out, with_tools=bool(turn.request.options.tools))
    files = (
        file
        for number, each in enumerate([*earlier, turn])
        for place, file in enumerate(each.attachments)
        if file.image is None and (number < gone or place in each.searched)
    )
    return list(dict.fromkeys([*known, *files]))


def _query(turn: Turn, earlier: Sequence[Turn]) -> str:
    is_follow_up = bool(earlier) and len(turn.prompt.split()) < _FOLLOW_UP_WORDS and len(turn.prompt) < 40
    return (f"{earlier[-1].prompt}\n{turn.prompt}" if is_follow_up else turn.prompt)[-2000:].strip() or "summary"
