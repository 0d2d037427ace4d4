"""Have the model that wrote a chat's last reply give the chat a title."""

import contextlib

from msgspec.structs import replace

from engine.base.errors import UserError
from engine.case import Message
from engine.chats.conversation import Conversation
from engine.chats.records import clean_title, title_for
from engine.chats.search_words import terms_of
from engine.inference.host import ModelHost
from engine.inference.plan import Choice
from engine.prompt.thinking import with_opening_tag

_REQUEST = "Give this conversation a title of two to six words, in its own language."
_BEGUN = 'Title: "'  # without which a small model chats on
_LONGEST_CHARACTERS, _MOST_TOKENS = 60, 24
_CHEAP_TOKENS = 1000  # GenAI may read the whole chat again, which is not worth it for a longer one


def lacks_title(conversation: Conversation) -> bool:
    """Return whether a chat still has the title that was made of its first message, and a reply to go by."""
    chat, last = conversation.chat, conversation.turns[-1] if conversation.turns else None
    if conversation.is_temporary or not last or not last.outcome or last.state != "done" or not last.reply.strip():
        return False
    is_cheap = last.outcome.backend == "direct" or last.outcome.prompt_tokens < _CHEAP_TOKENS
    return is_cheap and chat.title == title_for(chat.turns[0])


async def written_title(host: ModelHost, conversation: Conversation) -> str | None:
    """Return the model's title, or None if that model is not loaded and idle, or if it wrote nothing usable.

    The request continues the chat, so the model's cache serves both it and the next message.
    """
    turn = conversation.turns[-1]
    case = conversation.tree.case(replace(turn, kept_characters=0))
    reply = Message("assistant", with_opening_tag(turn.reply, turn.began_in_thinking))
    brief = replace(
        case.options, json_schema=None, max_tokens=_MOST_TOKENS, temperature=0, stop=('"', "\n"), think=False
    )
    messages = [*case.messages, reply, Message("user", _REQUEST), Message("assistant", _BEGUN)]
    case = replace(case, options=brief, messages=messages)
    wanted = Choice.of(replace(case, runtime=host.options.runtime), host.choice.force)
    if host.replies or not host.worker_pid or host.choice != wanted:
        return None
    with contextlib.suppress(UserError):
        async with host.submit(case, force=host.choice.force, is_private=True, is_errand=True) as run:
            outcome = await run.outcome
        title, is_whole = clean_title(outcome.answer).strip("'“”*#. "), outcome.finish_reason in ("end", "stop_string")
        if is_whole and len(title) <= _LONGEST_CHARACTERS and _is_about(title, turn.searchable_text()):
            return title
    return None


def _is_about(title: str, text: str) -> bool:
    """Small models often repeat the request, or write anything. Half of a title's words have to be in the chat."""
    words, known = [word[:5] for word in terms_of(title)], {word[:5] for word in terms_of(text[:20_000])}
    telling = [word for word in words if len(word) > 3 or not word.isascii()] or words
    return bool(telling) and 2 * sum(word in known for word in telling) >= len(telling)
