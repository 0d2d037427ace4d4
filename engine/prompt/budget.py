"""Fit a Case into the model's context by leaving out its oldest messages, or say by how much it is too long."""

import bisect
import functools
from typing import NamedTuple

from engine.base.errors import UserError
from engine.case import Case, Message
from engine.prompt.limits import MESSAGE_LIMIT_CHARACTERS
from engine.prompt.prompter import Prompter, TooManyTokensError

_REPLY_TOKENS = 512  # the most room that is kept free for the reply
_LONGEST_TOKEN = 100  # in characters
_SAMPLE_CHARACTERS = 20_000  # from which the tokens of a prompt past the limit are estimated


class PromptTooLongError(UserError):
    """A prompt has `needed` tokens, and does not fit the `context`. Far beyond it, that number is an estimate."""

    def __init__(self, message: str, needed: int, context: int) -> None:
        super().__init__(message)
        self.needed, self.context = needed, context


class Trimmed(NamedTuple):
    """A prompt without its oldest messages. One that is far too long has no `tokens`, and `needed` is an estimate."""

    tokens: list[int]
    needed: int
    left_out: int


def prompt_for(case: Case, prompter: Prompter, context: int | None) -> tuple[list[int], int]:
    """Return a Case's prompt as tokens, and how many of its oldest messages were left out to fit `context`.

    If `context` is None, nothing is left out or refused. A Case without messages gets `prompt_tokens` tokens of filler.
    """
    if case.messages and context and (case.options.task or case.options.trim is False):
        return _whole(prompter, case.messages, context, "The prompt", reply_tokens=1), 0
    if case.messages and context:
        return fit(prompter, case.messages, context, case.options.max_tokens)
    if case.messages:
        return prompter.encode(case.messages), 0
    if not case.prompt_tokens:
        raise UserError("The Case has neither messages nor prompt_tokens. Add one of them.")
    filler = prompter.encode([Message("user", "The sea is wide. " * (case.prompt_tokens // 4 + 1))])
    return filler[-case.prompt_tokens :], 0


def texts_for(case: Case, prompter: Prompter, context: int) -> list[list[int]]:
    """Return the tokens of each text that a Case wants embedded. One that is too long is refused, or cut if asked."""
    if not case.messages:
        return [prompt_for(case, prompter, None)[0][-context:]]
    if case.options.trim:
        starts = ([Message("user", each.content[: context * _LONGEST_TOKEN])] for each in case.messages)
        return [tokens[:-1][: context - 1] + tokens[-1:] for tokens in map(prompter.encode, starts)]
    return [_whole(prompter, [each], context, f"Text {number}") for number, each in enumerate(case.messages, 1)]


def _whole(prompter: Prompter, messages: list[Message], context: int, what: str, reply_tokens: int = 0) -> list[int]:
    try:
        if (size := sum(len(message.content) for message in messages)) > MESSAGE_LIMIT_CHARACTERS:
            sample = max((message.content for message in messages), key=len)[:_SAMPLE_CHARACTERS]
            raise TooManyTokensError(max(context + 1, prompter.count(sample) * size // len(sample)))
        tokens = prompter.encode(messages, context)
        needed, about = len(tokens), ""
    except TooManyTokensError as error:
        tokens, needed, about = [], error.estimate, "about "
    if (excess := needed + reply_tokens - context) > 0:
        reply, step = (", and a reply needs one more", ", or raise the context") if reply_tokens else ("", "")
        raise PromptTooLongError(
            f"{what} has {about}{needed} tokens{reply}, but the context holds {context}. Shorten it by {about}{excess} "
            f"tokens{step}.",
            needed,
            context,
        )
    if not tokens:
        raise UserError(f"{what} is empty. Give it some text.")
    return tokens


def fit(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> tuple[list[int], int]:
    """Return the tokens and the number left out, or raise a UserError if the last turn alone does not fit."""
    tokens, needed, left_out = trim(prompter, messages, context, max_tokens)
    if needed >= context:  # even a prompt that exactly fills the context aborts the runtime
        is_continued = messages[-1].role == "assistant"
        what, step = ("The reply so far", "Raise") if is_continued else ("The message", "Shorten the message, or raise")
        raise UserError(
            f"{what} needs {'' if tokens else 'about '}{needed:,} tokens and one more for a reply, but the context "
            f"holds {context:,}. {step} the context."
        )
    return tokens, left_out


def room_for_prompt(context: int, max_tokens: int | None) -> int:
    """Return how many tokens a prompt may have, if some are to be left for the reply."""
    return context - min(max_tokens or _REPLY_TOKENS, _REPLY_TOKENS, max(1, context // 4))


def trim(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> Trimmed:
    """Leave out as many of the oldest messages as is needed to keep room for a reply.

    The system prompt and the last turn always stay, even if they do not fit. The search starts from the newest turn, so
    its cost depends on the size of the context and not on the length of the chat.
    """
    room = room_for_prompt(context, max_tokens)
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    starts = [*(at for at in range(len(turns) - 1, 0, -1) if turns[at].role == "user"), 0]

    @functools.cache
    def without(start: int) -> Trimmed:
        try:
            tokens = prompter.encode(system + turns[start:] if start else messages, context)
        except TooManyTokensError as error:
            return Trimmed([], error.estimate, start)
        return Trimmed(tokens, len(tokens), start)

    def overflows(start: int) -> bool:
        return without(start).needed > room

    reach = 1
    while reach < len(starts) and not overflows(starts[reach - 1]):
        reach *= 4
    fitting = bisect.bisect_left(starts, True, reach // 4, min(reach, len(starts)), key=overflows)
    return without(starts[max(0, fitting - 1)])
