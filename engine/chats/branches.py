"""The turns of a chat as a tree, and a branch of it as the messages that a model sees."""

from collections import defaultdict
from collections.abc import Sequence

from engine.case import Case, Message, ModelRef
from engine.chats.records import Chat, Turn
from engine.prompt.attachments import with_attachments


class Tree:
    def __init__(self, chat: Chat) -> None:
        self._turns = {turn.id: turn for turn in chat.turns}
        self._children: dict[str | None, list[Turn]] = defaultdict(list)
        for turn in chat.turns:
            self._children[turn.parent].append(turn)
        leaf = self.get(chat.leaf) or (chat.turns[-1] if chat.turns else None)
        self.shown = self.branch_to(leaf)

    def get(self, turn_id: str | None) -> Turn | None:
        return self._turns.get(turn_id or "")

    def versions(self, turn: Turn) -> list[Turn]:
        return self._children[turn.parent]

    def branch_to(self, turn: Turn | None) -> list[Turn]:
        branch = []
        while turn:
            branch.append(turn)
            turn = self.get(turn.parent)
        return branch[::-1]

    def newest_below(self, turn: Turn) -> Turn:
        """Where the work on that branch was left."""
        below = {turn.id}
        for later in self._turns.values():
            if later.parent in below:
                below.add(later.id)
                turn = later
        return turn

    def case(self, turn: Turn) -> Case:
        """The Case that gave, or will give, this turn's reply."""
        request, earlier = turn.request, self.branch_to(turn)[:-1]
        messages = messages_for(request.system, earlier, with_attachments(turn.prompt, turn.attachments))
        if turn.kept_characters:
            messages.append(Message("assistant", turn.reply[: turn.kept_characters]))
        return Case(
            model=ModelRef(request.model),
            device=request.device,
            adapter=request.adapter,
            options=request.options,
            messages=messages,
        )


def messages_for(system: str, earlier: Sequence[Turn], prompt: str) -> list[Message]:
    """A partial reply counts. A prompt that got none joins the next one: many templates insist that roles alternate."""
    messages, unanswered = [Message("system", system)] if system else [], []
    for turn in earlier:
        unanswered.append(with_attachments(turn.prompt, turn.attachments))
        if turn.reply.strip():
            messages += [Message("user", "\n\n".join(unanswered)), Message("assistant", turn.reply)]
            unanswered = []
    return [*messages, Message("user", "\n\n".join([*unanswered, prompt]))]


def turns_left_out(earlier: Sequence[Turn], messages_left_out: int) -> int:
    """How many of the oldest turns made up that many of `messages_for`'s messages."""
    ends = [0, *(number for number, turn in enumerate(earlier, 1) if turn.reply.strip())]
    return ends[min(messages_left_out // 2, len(ends) - 1)]
