"""The turns of a chat as a tree, and a branch of it as the messages that a model sees."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from engine.base.markdown import fenced
from engine.case import Case, Message, ModelRef, ToolCall
from engine.chats.records import Chat, Source, Turn
from engine.prompt.attachments import user_message
from engine.prompt.thinking import with_opening_tag

_BEFORE_PASSAGES = "These passages are from my files. Use those that help to answer my message below."
_NOT_RUN = "The call was stopped before it had a result."


class Tree:
    """A chat's turns by parent and child. `shown` is the branch that ends at the chat's leaf."""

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
        """Return the turns that have the same parent as this one, itself included, oldest first."""
        return self._children[turn.parent]

    def branch_to(self, turn: Turn | None) -> list[Turn]:
        """Return the turns from the start of the chat to this one."""
        branch = []
        while turn:
            branch.append(turn)
            turn = self.get(turn.parent)
        return branch[::-1]

    def newest_below(self, turn: Turn) -> Turn:
        """Return the newest turn that follows from this one, which is where the work on its branch was left."""
        below = {turn.id}
        for later in self._turns.values():
            if later.parent in below:
                below.add(later.id)
                turn = later
        return turn

    def case(self, turn: Turn) -> Case:
        """Return the Case that gave, or will give, this turn's reply."""
        request, earlier = turn.request, self.branch_to(turn)[:-1]
        prompt = message_of(turn, turn.sources)
        messages = messages_for(request.system, earlier, prompt, with_tools=bool(request.options.tools))
        messages += _exchanges(turn)
        if turn.kept_characters:
            messages.append(
                Message("assistant", with_opening_tag(turn.reply[: turn.kept_characters], self._began(turn)))
            )
        return Case(
            model=ModelRef(request.model),
            backend=request.backend,
            device=request.device,
            adapter=request.adapter,
            options=request.options,
            messages=messages,
        )

    def _began(self, turn: Turn) -> bool:
        """Return whether the text that a turn continues began inside the model's thinking."""
        kept = turn.reply[: turn.kept_characters]
        return any(other.began_in_thinking and other.reply.startswith(kept) for other in self.versions(turn))


def mended(turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns with each after its parent. One whose parent is lost becomes a copy that follows the last."""
    waiting = {turn.id: turn for turn in turns}
    placed: dict[str, Turn] = {}
    for last in turns:
        ancestors, following = [], waiting.pop(last.id, None)
        while following:
            ancestors.append(following)
            following = waiting.pop(following.parent or "", None)
        for turn in reversed(ancestors):
            is_orphan = turn.parent is not None and turn.parent not in placed
            placed[turn.id] = replace(turn, parent=next(reversed(placed), None)) if is_orphan else turn
    return list(placed.values())


def message_of(turn: Turn, sources: Sequence[Source] = ()) -> Message:
    """Return a turn's message, with the attachments that go in whole, after the passages that were found for it."""
    whole = [file for place, file in enumerate(turn.attachments) if place not in turn.searched]
    # The best passage goes last, since small models heed the end best.
    passages = [f"From {source.label}:\n{fenced(source.text)}" for source in reversed(sources)]
    asked = turn.prompt or ", ".join(turn.attachments[place].name for place in turn.searched)
    return user_message("\n\n".join([_BEFORE_PASSAGES, *passages, asked]) if passages else asked, whole)


def messages_for(system: str, earlier: Sequence[Turn], prompt: Message, *, with_tools: bool = False) -> list[Message]:
    """Return the messages that a model reads for `prompt`, after the `earlier` turns.

    A partial reply counts. A prompt that got none joins the next one, as many templates need roles to alternate. The
    passages of earlier turns are left out, and so are their tool calls, unless the model is asked `with_tools`.
    """
    messages, unanswered = [Message("system", system)] if system else [], []
    for turn in earlier:
        unanswered.append(message_of(turn))
        if answers := _answers(turn, with_tools):
            messages += [_joined(unanswered), *answers]
            unanswered = []
    return [*messages, _joined([*unanswered, prompt])]


def _answers(turn: Turn, with_tools: bool) -> list[Message]:
    exchanges = _exchanges(turn) if with_tools else []
    if not exchanges and not turn.reply.strip():
        return []
    return [*exchanges, Message("assistant", with_opening_tag(turn.reply, turn.began_in_thinking))]


def _exchanges(turn: Turn) -> list[Message]:
    """Return the model's tool calls in a turn, each round of them followed by their results."""
    messages = []
    for each in turn.rounds:
        calls = tuple(ToolCall(call.called_as, call.arguments, call.id) for call in each.calls)
        messages.append(Message("assistant", each.said, tool_calls=calls))
        messages += [Message("tool", call.result or _NOT_RUN, tool_call_id=call.id) for call in each.calls]
    return messages


def _joined(prompts: Sequence[Message]) -> Message:
    images = tuple(image for prompt in prompts for image in prompt.images)
    return Message("user", "\n\n".join(prompt.content for prompt in prompts), images)


def turns_left_out(earlier: Sequence[Turn], messages_left_out: int, *, with_tools: bool = False) -> int:
    """Return how many of the oldest turns are left out, given how many of `messages_for`'s messages are."""
    turns = 0
    for number, turn in enumerate(earlier, 1):
        if answers := _answers(turn, with_tools):
            if (messages_left_out := messages_left_out - 1 - len(answers)) < 0:
                break
            turns = number
    return turns
