"""Fit a conversation into the context, and say what had to leave."""

import bisect

from engine.case import Case, Message
from engine.chat.prompt import Prompter
from engine.errors import UserError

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
    """Return the prompt, and how many of the oldest messages it leaves out. The system prompt always stays."""
    room = context - min(max_tokens or _REPLY_TOKENS, _REPLY_TOKENS, max(1, context // 4))
    tokens = prompter.encode(messages)
    if len(tokens) <= room:
        return tokens, 0
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    starts = [index for index, message in enumerate(turns) if message.role == "user" and index]
    left_out = 0
    if starts:
        first_fit = bisect.bisect_left(starts, True, key=lambda at: len(prompter.encode(system + turns[at:])) <= room)
        left_out = starts[min(first_fit, len(starts) - 1)]
        tokens = prompter.encode(system + turns[left_out:])
    if len(tokens) >= context:  # a prompt of exactly this length aborts the runtime
        raise UserError(
            f"The message needs {len(tokens):,} tokens and one more for a reply, but the context holds {context:,}. "
            "Shorten the message, or raise the context."
        )
    return tokens, left_out
