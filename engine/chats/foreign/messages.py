"""Make a chat of another app's messages. Its branches can begin at any message, and ours only at a turn."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from engine.chats.records import Chat, ChatSettings, Origin, Turn, TurnRequest, clean_title, title_for

# What an import can leave out, each in the plural.
Omission = Literal["images", "files", "tool steps", "other parts of messages", "empty chats", "unreadable chats"]
LeftOut = Counter[Omission]
_LATEST_TIME = 32e9


@dataclass(frozen=True)
class Said:
    """One message. One without a `role`, such as a tool's, only links its parent to its children."""

    key: str
    parent: str | None
    role: Literal["user", "assistant"] | None
    text: str = ""
    thinking: str = ""
    created: float | None = None
    model: str | None = None


@dataclass(frozen=True)
class Heading:
    """What the other app says of a chat as a whole. `identity` stays the same when the chat is exported again."""

    app: str
    identity: str
    title: str | None
    created: float | None
    updated: float | None
    shown: str | None  # the key of the last message of the branch that was shown
    system: str = ""
    pinned: bool = False


@dataclass(frozen=True)
class _Begun:
    """A turn, as far as the messages up to one point have filled it."""

    parent: str | None
    prompt: str
    created: float
    thinking: str = ""
    answer: str = ""
    model: str | None = None

    @property
    def id(self) -> str:
        """The id follows from the content, so that a second import finds the turn there already."""
        return _digest(self.parent, self.prompt, self.thinking, self.answer)


def chat_of(heading: Heading, messages: Sequence[Said]) -> Chat:
    """Return the chat with all of its branches. It has no turns if none of its messages has any text."""
    created = _time(heading.created) or next(filter(None, (_time(each.created) for each in messages)), 0.0)
    turns, prompts, shown = dict[str, Turn](), defaultdict[str | None, set[str]](set), None
    system = _whole(heading.system)
    for key, begun, is_complete in _walk(messages, created):
        shown = begun.id if key == heading.shown else shown
        if is_complete and (turn_id := begun.id) not in turns:
            siblings = prompts[begun.parent]
            origin: Origin = "regenerated" if begun.prompt in siblings else "edited" if siblings else "sent"
            siblings.add(begun.prompt)
            thinking = f"<think>\n{begun.thinking}\n</think>\n\n" if begun.thinking else ""
            turns[turn_id] = Turn(
                id=turn_id, parent=begun.parent, created=begun.created, origin=origin, prompt=begun.prompt,
                reply=thinking + begun.answer, state="done",
                request=TurnRequest(model=clean_title(_whole(begun.model or "")) or heading.app, system=system),
            )  # fmt: skip
    listed = list(turns.values())
    return Chat(
        id=_digest(heading.app, heading.identity),
        title=clean_title(_whole(heading.title or "")) or (title_for(listed[0]) if listed else ""),
        created=created,
        updated=_time(heading.updated) or max((turn.created for turn in listed), default=created),
        pinned=heading.pinned,
        settings=ChatSettings(system=system),
        leaf=shown if shown in turns else None,
        turns=listed,
    )


def _walk(messages: Sequence[Said], created: float) -> Iterator[tuple[str, _Begun, bool]]:
    """Yield each message's key after its parent's, with the turn so far, and whether a turn ends with that message."""
    keys, children = {each.key for each in messages}, defaultdict[str | None, list[Said]](list)
    for message in messages:
        children[message.parent if message.parent in keys else None].append(message)
    waiting: list[tuple[Said, _Begun | None]] = [(message, None) for message in reversed(children[None])]
    while waiting:
        message, begun = waiting.pop()
        begun, following = _with(begun, message, created), children[message.key]
        if begun:
            yield message.key, begun, not following or any(each.role == "user" for each in following)
        waiting += [(each, begun) for each in sorted(following, key=lambda each: each.created or 0)[::-1]]


def _with(begun: _Begun | None, message: Said, created: float) -> _Begun | None:
    text, when = _whole(message.text), _time(message.created) or (begun.created if begun else created)
    if message.role == "user":
        return _Begun(begun.id if begun else None, text, when)
    if message.role is None or not (text or message.thinking):
        return begun
    begun = begun or _Begun(None, "", when)  # the model spoke first
    thinking, answer = _joined(begun.thinking, _whole(message.thinking)), _joined(begun.answer, text)
    return replace(begun, thinking=thinking, answer=answer, created=when, model=message.model or begun.model)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _whole(text: str) -> str:
    """Replace half of a surrogate pair, which an app leaves behind when it cuts a text inside an emoji."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _time(seconds: float | None) -> float | None:
    return seconds if seconds and 0 < seconds < _LATEST_TIME else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
