"""One chat while it is open. Each change is stored before it is made here, so one that fails changes nothing.

It belongs to no model or device, so switching either keeps it.
"""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from engine.chats.branches import Tree
from engine.chats.records import Chat, ChatSettings, Draft, Request, Turn, title_for
from engine.chats.store import History
from engine.prompt.attachments import Attachment, with_attachments
from engine.prompt.limits import require_short
from engine.prompt.options import DEFAULT_TEMPERATURE, validate


class Conversation:
    def __init__(self, history: History, chat: Chat | None = None) -> None:
        self.history = history
        self._adopt(chat or Chat())

    @property
    def turns(self) -> list[Turn]:
        """Those of the branch that is shown."""
        return self.tree.shown

    @property
    def draft_name(self) -> str:
        """There is one draft for each chat, and one for the chat that has no message yet."""
        return self.chat.id if self.chat.turns else ""

    def draft(self) -> Draft:
        return self.history.note("draft", self.draft_name, Draft) or Draft()

    def save_draft(self, draft: Draft) -> None:
        if not self.chat.turns and self.chat.settings != ChatSettings():
            draft = replace(draft, settings=self.chat.settings)
        self.history.set_note("draft", self.draft_name, None if draft == Draft() else draft)

    def configure(self, settings: ChatSettings) -> None:
        validate(settings.options())
        self.history.change(self.chat.id, settings=settings)
        self.chat.settings = settings

    def request(self, model: str, device: str, adapter: str | None, usual_context: int | None = None) -> Request:
        settings = self.chat.settings
        options = settings.options(usual_context)
        return Request(model=model, device=device, adapter=adapter, system=settings.system, options=options)

    def send(self, prompt: str, attachments: Sequence[Attachment], request: Request, edits: Turn | None = None) -> Turn:
        require_short(with_attachments(prompt, attachments))
        turn = Turn(prompt=prompt, attachments=tuple(attachments), request=request)
        if edits:
            turn.parent, turn.origin = edits.parent, "edited"
        elif self.turns:
            turn.parent = self.turns[-1].id
        return self._add(turn)

    def regenerate(self, turn: Turn, request: Request) -> Turn:
        """The same model must give another reply, so it samples. Another one gets the same seed, to be comparable."""
        before, options = turn.request, request.options
        if (before.model, before.device, before.adapter) != (request.model, request.device, request.adapter):
            if self.chat.settings.seed is None:
                options = replace(options, seed=before.options.seed)
        elif options.temperature is None and turn.reply and _is_greedy_by_default(turn):
            options = replace(options, temperature=DEFAULT_TEMPERATURE)
        return self._add(_version_of(turn, replace(request, options=options)))

    def extend(self, turn: Turn, request: Request) -> Turn:
        """Continue a reply where it ended."""
        version = _version_of(turn, request)
        version.origin, version.reply, version.kept_characters = "continued", turn.reply, len(turn.reply)
        return self._add(version)

    def retry(self, turn: Turn, request: Request) -> Turn:
        """Run a turn that failed again. It stays as a version only if it has a reply to keep."""
        version = self._add(replace(_version_of(turn, request), origin="regenerated" if turn.reply else turn.origin))
        if not turn.reply and self.tree.newest_below(turn) is turn:
            self.take_back(turn, version.id)
        return version

    def take_back(self, turn: Turn, leaf: str | None) -> None:
        """Remove a turn that nothing follows, and show the branch that ends at `leaf`."""
        self.history.remove_turn(self.chat.id, turn.id)
        self.history.change(self.chat.id, leaf=leaf)
        self._adopt(replace(self.chat, turns=[each for each in self.chat.turns if each is not turn], leaf=leaf))

    def show(self, turn: Turn) -> None:
        """Switch to a branch that has `turn`."""
        if turn not in self.turns:
            leaf = self.tree.newest_below(turn).id
            self.history.change(self.chat.id, leaf=leaf)
            self._adopt(replace(self.chat, leaf=leaf))

    def _add(self, turn: Turn) -> Turn:
        chat = replace(self.chat, turns=[*self.chat.turns, turn], leaf=turn.id, updated=time.time())
        if not self.chat.turns:
            chat.title, chat.created = title_for(turn), chat.updated
        self.history.merge([chat])  # whole, in case that it was deleted elsewhere, or lost with a damaged store
        self._adopt(chat)
        return turn

    def _adopt(self, chat: Chat) -> None:
        self.chat, self.tree = chat, Tree(chat)


def _version_of(turn: Turn, request: Request) -> Turn:
    return Turn(
        parent=turn.parent, origin="regenerated", prompt=turn.prompt, attachments=turn.attachments, request=request
    )


def _is_greedy_by_default(turn: Turn) -> bool:
    """A temperature in the turn's own request says nothing of the model's, as after an earlier regeneration."""
    samples = turn.outcome is not None and turn.outcome.search.get("do_sample")
    return not samples or turn.request.options.temperature is not None
