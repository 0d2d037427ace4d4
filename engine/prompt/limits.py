"""Limit the length of a message. The limit is checked before any work is spent on the message."""

from engine.base.errors import UserError

MESSAGE_LIMIT_CHARACTERS = 2_000_000


def require_short(message: str) -> None:
    """Raise a UserError if the message has more characters than the limit."""
    if (size := len(message)) > MESSAGE_LIMIT_CHARACTERS:
        raise UserError(f"The message has {size:,} characters; the limit is {MESSAGE_LIMIT_CHARACTERS:,}. Shorten it.")
