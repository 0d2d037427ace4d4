"""The longest message, which is checked before any work is spent on one."""

from engine.base.errors import UserError

MESSAGE_LIMIT_CHARACTERS = 2_000_000


def require_short(message: str) -> None:
    if (size := len(message)) > MESSAGE_LIMIT_CHARACTERS:
        raise UserError(f"The message has {size:,} characters; the limit is {MESSAGE_LIMIT_CHARACTERS:,}. Shorten it.")
