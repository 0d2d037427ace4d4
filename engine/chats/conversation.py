"""One chat while it is open, and the ways in which it can change.

Each change is stored first, off the event loop, and only then made here, so one that fails changes nothing. Await one
change before making the next. A chat belongs to no model or device, so switching either keeps it.
"""

import time
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.settings import Settings
from engine.chats.branches import Tree
from engine.chats.records import Chat, ChatSettings, Turn, TurnRequest, clean_title, new_id, title_for
from engine.chats.store import History, UnknownChatError
from engine.prompt.attachments import Attachment, with_attachments
from engine.prompt.limits import require_short
from engine.prompt.options import DEFAULT_TEMPERATURE, validate, with_speed_settings


class Conversation:
    def __init__(self, history: History, chat: Chat | None = None) -> None:
        """Without a `chat`, this is a new one, which is stored with its first message."""
        self.history = history
        self._leaf_before: dict[str, str | None] = {}  # by turn: what was shown before it was added
        self._seen_elsewhere: set[str | None] = set()  # the turns that `branched_elsewhere` has told of
        self.chat = chat or Chat()
        self.usual_settings = ChatSettings()  # those that a new chat started with
        self.is_temporary = False  # its history is in memory, and is its own
        self.tree = Tree(self.chat)

    @classmethod
    async def open(cls, history: History, chat_id: str | None) -> Self:
        """Load a saved chat, or start a new one if `chat_id` is None."""
        if chat_id:
            return cls(history, await off_loop(history.load, chat_id))
        conversation = cls(history, Chat(settings=await off_loop(default_settings, history)))
        conversation.usual_settings = conversation.chat.settings
        return conversation

    @classmethod
    async def temporary(cls, history: History) -> Self:
        """Start a chat of which nothing reaches the disk. `history` only supplies the default preset."""
        conversation = await cls.open(history, None)
        conversation.history, conversation.is_temporary = History(None), True
        return conversation

    @property
    def turns(self) -> list[Turn]:
        """The turns of the branch that is shown."""
        return self.tree.shown

    @property
    def draft_name(self) -> str:
        """The name of this chat's draft in the history. The chat that has no message yet has the empty name."""
        return self.chat.id if self.chat.turns or self.is_temporary else ""

    async def keep_in(self, history: History) -> None:
        """Make a temporary chat an ordinary one of this history."""
        await off_loop(history.merge, [self.chat])
        self.history, self.is_temporary = history, False

    async def configure(self, settings: ChatSettings) -> None:
        validate(settings.options())
        await self.change(settings=settings)

    async def change(self, **fields: str | bool | ChatSettings) -> None:
        """Change the chat's title, its pin, its folder or its settings."""
        if self.chat.turns:  # otherwise it is not stored yet
            await off_loop(self.history.change, self.chat.id, **fields)
        self.chat = replace(self.chat, **fields)

    def request(self, model: str, device: str, adapter: str | None, usual: Settings | None = None) -> TurnRequest:
        """Return the request for a reply from this model, with the chat's settings over the app's `usual` ones."""
        settings, usual = self.chat.settings, usual or Settings(backend="genai")
        request = TurnRequest(
            model=model, device=device, adapter=adapter, backend=usual.backend, system=settings.system
        )
        return request.with_options(with_speed_settings(settings.options(usual.context), usual))

    async def send(
        self, prompt: str, attachments: Sequence[Attachment], request: TurnRequest, edits: Turn | None = None
    ) -> Turn:
        """Add a message at the end of the branch, or as a new version of the turn that it `edits`."""
        require_short(with_attachments(prompt, attachments))
        turn = Turn(prompt=prompt, attachments=tuple(attachments), request=request)
        if edits:
            turn.parent, turn.origin = edits.parent, "edited"
        elif self.turns:
            turn.parent = self.turns[-1].id
        return await self._add(turn)

    async def regenerate(self, turn: Turn, request: TurnRequest) -> Turn:
        """Add a version of a turn, for another reply to the same message.

        The same model has to give a different reply, so it samples. Another one gets the same seed, to be comparable.
        """
        before, options = turn.request, request.options
        if (before.model, before.device, before.adapter) != (request.model, request.device, request.adapter):
            if self.chat.settings.seed is None:
                options = replace(options, seed=before.options.seed)
        elif options.temperature is None and turn.reply and _is_greedy_by_default(turn):
            options = replace(options, temperature=DEFAULT_TEMPERATURE)
        return await self._add(_version_of(turn, request.with_options(options)))

    async def extend(self, turn: Turn, request: TurnRequest) -> Turn:
        """Add a version of a turn, whose reply continues where this one ended."""
        version = _version_of(turn, request)
        version.origin, version.reply, version.kept_characters = "continued", turn.reply, len(turn.reply)
        version.searched, version.sources, version.rounds = turn.searched, turn.sources, turn.rounds
        return await self._add(version)

    async def retry(self, turn: Turn, request: TurnRequest) -> Turn:
        """Add a turn in the place of one that failed, which stays as a version only if it has some reply to keep."""
        version = replace(_version_of(turn, request), origin="regenerated" if turn.reply else turn.origin)
        is_needless = not turn.reply and not turn.rounds and self.tree.newest_below(turn) is turn
        return await self._add(version, instead_of=turn if is_needless else None)

    async def take_back(self, turn: Turn) -> None:
        """Remove a turn that was just added, and show the branch that was shown before it."""
        await self._remove(turn, self._leaf_before.get(turn.id))

    async def rewrite(self, turn: Turn, reply: str) -> None:
        """Add a version of a turn with a reply that the user wrote, followed by copies of the turns after it."""
        require_short(reply)
        version, *following = _copies(self.turns[self.turns.index(turn) :], turn.parent)
        version = replace(_without_reply(version), reply=reply, origin="edited", created=time.time())
        await self._add(replace(version, sources=turn.sources, rounds=turn.rounds), *following)

    async def delete_reply(self, turn: Turn) -> None:
        """Remove a turn's reply, with its tool calls and its sources. The message stays."""
        emptied = _without_reply(turn)
        await off_loop(self.history.save_turn, self.chat.id, emptied, even_if_finished=True)
        self._adopt(replace(self.chat, turns=[emptied if each is turn else each for each in self.chat.turns]))

    async def delete_turn(self, turn: Turn) -> None:
        """Remove a message and its reply from the branch that is shown. The turns after it stay."""
        leaf: str | None = self.turns[-1].id
        if leaf == turn.id:
            versions = [each for each in self.tree.versions(turn) if each is not turn]
            leaf = self.tree.newest_below(versions[-1]).id if versions else turn.parent
        await self._remove(turn, leaf)

    async def fork(self, turn: Turn) -> Chat:
        """Store a new chat that has the turns up to this one, and return it."""
        turns, title = _copies(self.tree.branch_to(turn), None), clean_title(f"{self.chat.title} (fork)")
        chat = Chat(title=title, settings=self.chat.settings, leaf=turns[-1].id, turns=turns, folder=self.chat.folder)
        await off_loop(self.history.merge, [chat])
        return chat

    async def show(self, turn: Turn) -> None:
        """Switch to a branch that has `turn`."""
        if turn not in self.turns:
            leaf = self.tree.newest_below(turn).id
            await off_loop(self.history.change, self.chat.id, leaf=leaf)
            self._adopt(replace(self.chat, leaf=leaf))

    async def branched_elsewhere(self) -> bool:
        """Return whether another process has put turns on another branch since this was last asked.

        That happens when both go on from the same turn, since neither reads what the other writes.
        """
        try:
            stored = await off_loop(self.history.load, self.chat.id)
        except UnknownChatError:
            return False
        after_this_branch = {self.turns[-1].id if self.turns else None}
        beside: set[str | None] = set()
        for turn in stored.turns:
            if not self.tree.get(turn.id):
                (after_this_branch if turn.parent in after_this_branch else beside).add(turn.id)
        is_news = not beside <= self._seen_elsewhere
        self._seen_elsewhere |= beside
        return is_news

    async def _add(self, turn: Turn, *following: Turn, instead_of: Turn | None = None) -> Turn:
        turns = [*(each for each in self.chat.turns if each is not instead_of), turn, *following]
        chat = replace(self.chat, turns=turns, leaf=turns[-1].id, updated=time.time())
        if not self.chat.turns:
            chat.title, chat.created = title_for(turn), chat.updated

        def store() -> None:
            self.history.merge([chat])  # all of it, in case it was deleted elsewhere, or lost with a damaged file
            if instead_of:
                self.history.remove_turn(chat.id, instead_of.id)

        await off_loop(store)
        self._leaf_before[turn.id] = self.chat.leaf
        self._adopt(chat)
        return turn

    async def _remove(self, turn: Turn, leaf: str | None) -> None:
        """Remove a turn, whose children then follow its parent, and show the branch that ends at `leaf`."""
        others = [each for each in self.chat.turns if each is not turn]
        turns = [replace(each, parent=turn.parent) if each.parent == turn.id else each for each in others]

        def store() -> None:
            self.history.remove_turn(self.chat.id, turn.id)
            self.history.change(self.chat.id, leaf=leaf)

        await off_loop(store)
        self._adopt(replace(self.chat, turns=turns, leaf=leaf))

    def _adopt(self, chat: Chat) -> None:
        self.chat, self.tree = chat, Tree(chat)


def default_settings(history: History) -> ChatSettings:
    """Return the settings of a new chat: those of the default preset, if there is one."""
    name = history.note("window", "default preset", str)
    return (history.note("preset", name, ChatSettings) if name else None) or ChatSettings()


def _copies(branch: Sequence[Turn], parent: str | None) -> list[Turn]:
    copies: list[Turn] = []
    for turn in branch:
        state = "done" if turn.state == "done" else "interrupted"
        copies.append(replace(turn, id=new_id(), parent=copies[-1].id if copies else parent, state=state))
    return copies


def _without_reply(turn: Turn) -> Turn:
    return replace(
        turn, reply="", kept_characters=0, state="done", outcome=None, sources=(), rounds=(), is_rewritten=True
    )


def _version_of(turn: Turn, request: TurnRequest) -> Turn:
    return Turn(
        parent=turn.parent, origin="regenerated", prompt=turn.prompt, attachments=turn.attachments, request=request
    )


def _is_greedy_by_default(turn: Turn) -> bool:
    """Return whether the model may be greedy by default. A turn with a temperature of its own cannot rule that out."""
    samples = turn.outcome is not None and turn.outcome.search.get("do_sample")
    return not samples or turn.request.options.temperature is not None
