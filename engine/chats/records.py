"""What the history holds.

The store and the JSON export both keep these, with the Options and the Outcome in them. A change to any that an earlier
release could not read needs a new HISTORY_VERSION and EXPORT_VERSION: that release would take it for damage.
"""

import re
import secrets
import time
from typing import Annotated, Literal

import msgspec

from engine.case import Options, Outcome
from engine.prompt.attachments import Attachment

TITLE_LIMIT_CHARACTERS = 200
_AUTOMATIC_TITLE_CHARACTERS = 48

Id = Annotated[str, msgspec.Meta(pattern=r"^[0-9A-Za-z_-]{1,64}\Z")]
Timestamp = Annotated[float, msgspec.Meta(ge=0, le=32e9)]  # Unix time, as far as Windows can turn it into a date
Origin = Literal["sent", "edited", "regenerated", "continued"]
State = Literal["writing", "interrupted", "done"]


def new_id() -> str:
    return secrets.token_hex(6)


class ChatSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """None is the model's own value; for the seed, a new one for each reply."""

    system: str = ""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    context: int | None = None

    def options(self, usual_context: int | None = None) -> Options:
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        del given["system"]
        return Options(**{"context": usual_context, **given})


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """What a reply was asked of. With the turns before it, this makes its Case."""

    model: str
    device: str = "auto"
    adapter: str | None = None
    system: str = ""
    options: Options = msgspec.field(default_factory=Options)


class Turn(msgspec.Struct, kw_only=True, eq=False):
    """A message and its reply. Turns with the same parent are versions of each other, and each starts a branch."""

    id: Id = msgspec.field(default_factory=new_id)
    parent: Id | None = None
    created: Timestamp = msgspec.field(default_factory=time.time)
    origin: Origin = "sent"
    prompt: str
    attachments: tuple[Attachment, ...] = ()
    reply: str = ""
    kept_characters: int = 0  # of the reply, from the version that it continues
    state: State = "writing"
    request: Request
    outcome: Outcome | None = None

    def __post_init__(self) -> None:
        if self.outcome and not self.outcome.text:
            self.outcome.text = self.reply[self.kept_characters :]

    def stored(self) -> "Turn":
        """A copy without a second copy of the text, and without the logs, which are large and name the user's files."""
        copy = msgspec.structs.replace(self, outcome=None)
        if self.outcome:
            copy.outcome = msgspec.structs.replace(self.outcome, text="", log=[], libraries={}, crash=None)
        return copy


class Chat(msgspec.Struct, kw_only=True):
    id: Id = msgspec.field(default_factory=new_id)
    title: str = ""
    created: Timestamp = msgspec.field(default_factory=time.time)
    updated: Timestamp = msgspec.field(default_factory=time.time)
    pinned: bool = False
    settings: ChatSettings = ChatSettings()
    leaf: Id | None = None  # the last turn of the branch that is shown
    turns: list[Turn] = []  # of every branch, each after its parent


class ChatEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chat in a list. In the results of a search, it also says where the hit is."""

    id: str
    title: str
    updated: float
    pinned: bool
    turn: str | None = None
    excerpt: str = ""


class Draft(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    editing: str | None = None  # the turn that this will be a version of
    aside: "Draft | None" = None  # what was being typed when the edit began
    settings: ChatSettings | None = None  # of a new chat, which is stored only with its first message

    @property
    def is_blank(self) -> bool:
        return not self.text.strip() and not self.attachments

    def joined(self, other: "Draft") -> "Draft":
        text = "\n\n".join(filter(None, (self.text, other.text)))
        return msgspec.structs.replace(
            self, text=text, attachments=tuple(dict.fromkeys(self.attachments + other.attachments))
        )


def clean_title(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())[:TITLE_LIMIT_CHARACTERS]


def title_for(turn: Turn) -> str:
    """The start of the first message. Asking the model would delay the next reply, and small ones title badly."""
    lines = (line.lstrip("#> \t") for line in turn.prompt[:2000].splitlines() if not line.startswith("```"))
    names = ", ".join(attachment.name for attachment in turn.attachments)
    title = next(filter(None, map(clean_title, (*lines, names))), "Untitled")
    if len(title) <= _AUTOMATIC_TITLE_CHARACTERS:
        return title
    start = title[: _AUTOMATIC_TITLE_CHARACTERS + 1]
    whole_words = start.rpartition(" ")[0]
    return (whole_words if len(whole_words) > len(start) // 2 else start[:-1]).rstrip(",.;: ") + "…"
