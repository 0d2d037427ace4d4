"""Fit a conversation into the context, and say what had to leave."""

import bisect
import functools

from engine.base.errors import UserError
from engine.case import Case, Message
from engine.prompt.prompter import Prompter

_REPLY_TOKENS = 512


def prompt_for(case: Case, prompter: Prompter, context: int | None) -> tuple[list[int], int]:
    """Like `fit`. Without a `context`, nothing is left out or refused."""
    if case.messages and context:
        return fit(prompter, case.messages, context, case.options.max_tokens)
    if case.messages:
        return prompter.encode(case.messages), 0
    if not case.prompt_tokens:
        raise UserError("The Case has neither messages nor prompt_tokens. Add one of them.")
    filler = prompter.encode([Message("user", "The sea is wide. " * (case.prompt_tokens // 4 + 1))])
    return filler[-case.prompt_tokens :], 0


def fit(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> tuple[list[int], int]:
    """Like `trim`, but refuses a last message that cannot fit even alone."""
    tokens, left_out = trim(prompter, messages, context, max_tokens)
    if len(tokens) >= context:  # a prompt of exactly this length aborts the runtime
        is_continued = messages[-1].role == "assistant"
        what, step = ("The reply so far", "Raise") if is_continued else ("The message", "Shorten the message, or raise")
        raise UserError(
            f"{what} needs {len(tokens):,} tokens and one more for a reply, but the context holds {context:,}. "
            f"{step} the context."
        )
    return tokens, left_out


def trim(prompter: Prompter, messages: list[Message], context: int, max_tokens: int | None) -> tuple[list[int], int]:
    """Return the prompt, and how many of the oldest messages it leaves out. The system prompt always stays.

    The search starts from the newest turn, so its cost follows the context and not the length of the chat.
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
