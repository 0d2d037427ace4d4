"""Fit a conversation into the model's context by leaving out its oldest messages."""

import bisect
import functools

from engine.base.errors import UserError
from engine.case import Case, Message
from engine.prompt.prompter import Prompter

_REPLY_TOKENS = 512  # the most room that is kept free for the reply


def prompt_for(case: Case, prompter: Prompter, context: int | None) -> tuple[list[int], int]:
    """Return a Case's prompt as tokens, and how many of its oldest messages were left out to fit `context`.

    If `context` is None, nothing is left out or refused. A Case without messages gets `prompt_tokens` tokens of filler.
    """
    if case.messages and context:
        return fit(prompter, case.messages, context, case.options.max_tokens)
    if case.messages:
        return prompter.encode(case.messages), 0
    if not case.prompt_tokens:
        raise UserError("The Case has neither messages nor prompt_tokens. Add one of them.")
    filler = prompter.encode([Message("user", "The sea is wide. " * (case.prompt_tokens // 4 + 1))])
    return filler[-case.prompt_tokens :], 0


def fit(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> tuple[list[int], int]:
    """Return what `trim` does, but raise a UserError if the last turn does not fit the context even by itself."""
    tokens, left_out = trim(prompter, messages, context, max_tokens)
    if len(tokens) >= context:  # even a prompt that exactly fills the context aborts the runtime
        is_continued = messages[-1].role == "assistant"
        what, step = ("The reply so far", "Raise") if is_continued else ("The message", "Shorten the message, or raise")
        raise UserError(
            f"{what} needs {len(tokens):,} tokens and one more for a reply, but the context holds {context:,}. "
            f"{step} the context."
        )
    return tokens, left_out


def trim(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> tuple[list[int], int]:
    """Return the prompt's tokens, and how many of the oldest messages were left out to leave room for a reply.

    The system prompt and the last turn always stay, even if they do not fit. The search starts from the newest turn, so
    its cost depends on the size of the context and not on the length of the chat.
    """
    room = context - min(max_tokens or _REPLY_TOKENS, _REPLY_TOKENS, max(1, context // 4))
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    starts = [*(at for at in range(len(turns) - 1, 0, -1) if turns[at].role == "user"), 0]

    @functools.cache
    def encode(start: int) -> list[int]:
        return prompter.encode(system + turns[start:] if start else messages)

    def overflows(start: int) -> bool:
        return len(encode(start)) > room

    reach = 1
    while reach < len(starts) and not overflows(starts[reach - 1]):
        reach *= 4
    fitting = bisect.bisect_left(starts, True, reach // 4, min(reach, len(starts)), key=overflows)
    left_out = starts[max(0, fitting - 1)]
    return encode(left_out), left_out
