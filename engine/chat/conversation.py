"""The turns of one chat. It belongs to no model or device, so switching either keeps it."""

from dataclasses import dataclass, field

from engine.case import Message, Outcome


@dataclass
class Turn:
    prompt: str
    outcome: Outcome | None = None


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)

    def messages(self) -> list[Message]:
        """What the model sees. A partial reply counts; a prompt that got none joins the next one,
        because many templates insist that the roles alternate."""
        messages, unanswered = [], []
        for turn in self.turns:
            unanswered.append(turn.prompt)
            if turn.outcome and turn.outcome.text.strip():
                messages += [Message("user", "\n\n".join(unanswered)), Message("assistant", turn.outcome.text)]
                unanswered = []
        return [*messages, Message("user", "\n\n".join(unanswered))] if unanswered else messages
