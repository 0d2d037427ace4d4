"""The records that the history stores, and that its JSON export holds.

A later release may add options and fields without raising a format number, so none that is unknown here is an error.
A change that this release would misread needs a new HISTORY_VERSION, with a migration, and a new EXPORT_VERSION.
"""

import contextlib
import re
import secrets
import time
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from engine.case import Backend, Options, Outcome
from engine.prompt.attachments import Attachment

T = TypeVar("T")
TITLE_LIMIT_CHARACTERS = 200
_AUTOMATIC_TITLE_CHARACTERS = 48

Id = Annotated[str, msgspec.Meta(pattern=r"^[0-9A-Za-z_-]{1,64}\Z")]
Timestamp = Annotated[float, msgspec.Meta(ge=0, le=32e9)]  # Unix time, as far as Windows can turn it into a date
Origin = Literal["sent", "edited", "regenerated", "continued"]
State = Literal["writing", "interrupted", "done"]
CallState = Literal["waiting", "running", "done", "failed", "declined"]


def new_id() -> str:
    return secrets.token_hex(6)


class ChatSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings of one chat. None means the model's own value, or for the seed a new one with each reply."""

    system: str = ""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    context: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    think: bool | None = None
    collections: tuple[str, ...] = ()  # the names of those that each message is looked up in
    tool_servers: tuple[str, ...] = ()  # the names of those whose tools the model may call

    def as_preset(self) -> "ChatSettings":
        """Return these settings without the collections and the tool servers, which each chat turns on for itself."""
        return msgspec.structs.replace(self, collections=(), tool_servers=())

    def options(self, usual_context: int | None = None) -> Options:
        """Return the Options for one reply. `usual_context` applies if the chat sets no context of its own."""
        fields = msgspec.structs.asdict(self).items()
        given = {name: value for name, value in fields if value is not None and name in Options.__struct_fields__}
        return Options(**{"context": usual_context, **given})


class TurnRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The model and the settings with which a reply was asked for. With the turns before it, this makes its Case."""

    model: str
    device: str = "auto"
    adapter: str | None = None
    backend: Backend = "genai"
    system: str = ""
    # Kept as JSON, so that an option of a later release survives being read, exported and imported here.
    stored_options: dict[str, Any] = msgspec.field(name="options", default_factory=dict)

    def __post_init__(self) -> None:
        self.stored_options.update(msgspec.structs.asdict(self.options))  # which checks them, and fixes the seed

    @property
    def options(self) -> Options:
        """Those of the options that this release knows."""
        known = {name: value for name, value in self.stored_options.items() if name in Options.__struct_fields__}
        return msgspec.convert(known, Options)

    def with_options(self, options: Options) -> "TurnRequest":
        return msgspec.structs.replace(self, stored_options=msgspec.structs.asdict(options))


class Source(msgspec.Struct, frozen=True):
    """A passage that a search found in a file."""

    path: str
    page: int | None  # of a PDF, or the slide; None if the file has no pages
    text: str

    @property
    def file_name(self) -> str:
        return re.split(r"[/\\]", self.path)[-1]

    @property
    def label(self) -> str:
        return self.file_name + (f", page {self.page}" if self.page else "")


class ToolUse(msgspec.Struct, kw_only=True, eq=False):
    """A model's call of a tool, and the text that the model got back."""

    id: str
    server: str  # empty if no server has such a tool
    name: str  # the tool's own
    called_as: str  # which differs if two servers have a tool of that name
    arguments: dict[str, Any]
    result: str = ""
    state: CallState = "waiting"


class ToolRound(msgspec.Struct, frozen=True):
    """What a model wrote before it called tools, and those calls. Its reply goes on once it has their results."""

    said: str
    calls: tuple[ToolUse, ...]


class Turn(msgspec.Struct, kw_only=True, eq=False):
    """A message and its reply. Turns with the same parent are versions of each other, and each starts a branch."""

    id: Id = msgspec.field(default_factory=new_id)
    parent: Id | None = None
    created: Timestamp = msgspec.field(default_factory=time.time)
    origin: Origin = "sent"
    prompt: str
    attachments: tuple[Attachment, ...] = ()
    reply: str = ""
    kept_characters: int = 0  # how much of the reply comes from the version that this one continues
    state: State = "writing"
    request: TurnRequest
    outcome: Outcome | None = None
    searched: tuple[int, ...] = ()  # the indexes of the attachments that were too long to go in whole
    sources: tuple[Source, ...] = ()  # the passages that went in before the message, the best first
    rounds: tuple[ToolRound, ...] = ()  # which come before `reply`
    is_rewritten: bool = False  # the user has edited or deleted the reply

    def __post_init__(self) -> None:
        if self.outcome and not self.outcome.text:
            self.outcome = msgspec.structs.replace(self.outcome, text=self.reply[self.kept_characters :])

    @property
    def began_in_thinking(self) -> bool | None:
        """Whether the chat template opened the model's thinking, so that `reply` lacks the opening tag."""
        return self.outcome.began_in_thinking if self.outcome else None

    @property
    def calls(self) -> list[ToolUse]:
        return [call for each in self.rounds for call in each.calls]

    def searchable_text(self) -> str:
        files = (f"{file.name}\n{file.text}" for file in self.attachments)
        results = (f"{call.name}\n{call.result}" for call in self.calls)
        return "\n".join([self.prompt, *(each.said for each in self.rounds), self.reply, *files, *results])

    def stored(self) -> "Turn":
        """Return a copy to store. Its Outcome repeats no text and has no log, which is large and names files."""
        copy = msgspec.structs.replace(self, outcome=None)
        if self.outcome:
            copy.outcome = msgspec.structs.replace(
                self.outcome, text="", thinking="", answer="", log=[], libraries={}, crash=None
            )
        return copy


class Chat(msgspec.Struct, kw_only=True):
    """A conversation with all of its branches."""

    id: Id = msgspec.field(default_factory=new_id)
    title: str = ""
    created: Timestamp = msgspec.field(default_factory=time.time)
    updated: Timestamp = msgspec.field(default_factory=time.time)
    pinned: bool = False
    settings: ChatSettings = ChatSettings()
    leaf: Id | None = None  # the last turn of the branch that is shown
    turns: list[Turn] = []  # of every branch, each after its parent
    folder: str = ""

    def portable(self) -> "Chat":
        """Return the chat as it goes into an export or comes out of one, naming no path and starting no program."""

        def without_paths(turn: Turn) -> Turn:
            copy = turn.stored()
            copy.attachments = tuple(msgspec.structs.replace(file, path=None) for file in turn.attachments)
            copy.sources = tuple(msgspec.structs.replace(source, path=source.file_name) for source in turn.sources)
            return copy

        turns = list(map(without_paths, self.turns))
        return msgspec.structs.replace(self, settings=self.settings.as_preset(), turns=turns)


class ChatName(msgspec.Struct, frozen=True):
    """A chat in the result of an export or an import."""

    id: str
    title: str


class ChatEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chat in a list. In the results of a search, it also says where the hit is."""

    id: str
    title: str
    updated: float
    pinned: bool
    turn: str | None = None
    excerpt: str = ""
    folder: str = ""
    trashed: float | None = None  # when it was moved to the trash


class Draft(msgspec.Struct, frozen=True, omit_defaults=True):
    """A message that has been typed and not yet sent."""

    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    editing: str | None = None  # the turn that this will be a version of
    aside: "Draft | None" = None  # what was being typed when the edit began
    settings: ChatSettings | None = None  # of a new chat, which is stored only with its first message

    @property
    def is_blank(self) -> bool:
        return not self.text.strip() and not self.attachments

    def joined(self, other: "Draft") -> "Draft":
        """Return this draft with another's text and attachments added at its end."""
        text = "\n\n".join(filter(None, (self.text, other.text)))
        return msgspec.structs.replace(
            self, text=text, attachments=tuple(dict.fromkeys(self.attachments + other.attachments))
        )


def decode_record(stored: str, kind: type[T]) -> T:
    """Read a stored record. An optional field that has a value unknown to this release reads as its default.

    Raises msgspec.DecodeError only if the record is damaged.
    """
    try:
        return msgspec.json.decode(stored, type=kind)
    except msgspec.ValidationError:
        if not issubclass(kind, msgspec.Struct):
            raise
        document, readable = msgspec.json.decode(stored, type=dict[str, Any]), {}
        for field in msgspec.structs.fields(kind):
            with contextlib.suppress(KeyError, msgspec.ValidationError):
                msgspec.convert(document[field.encode_name], field.type)
                readable[field.encode_name] = document[field.encode_name]
        return msgspec.convert(readable, kind)


def clean_title(text: str) -> str:
    """Return a title as one line of printable text, within the limit."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())[:TITLE_LIMIT_CHARACTERS]


def title_for(turn: Turn) -> str:
    """Make a title of the first message. It stands until the model has written one: see engine.chats.titles."""
    lines = (line.lstrip("#> \t") for line in turn.prompt[:2000].splitlines() if not line.startswith("```"))
    names = ", ".join(attachment.name for attachment in turn.attachments)
    title = next(filter(None, map(clean_title, (*lines, names))), "Untitled")
    if len(title) <= _AUTOMATIC_TITLE_CHARACTERS:
        return title
    start = title[: _AUTOMATIC_TITLE_CHARACTERS + 1]
    whole_words = start.rpartition(" ")[0]
    return (whole_words if len(whole_words) > len(start) // 2 else start[:-1]).rstrip(",.;: ") + "…"
