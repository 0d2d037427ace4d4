"""Count how much of the context the next message would use, with the model's tokenizer and without a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.case import Message, Options
from engine.models.folder import open_folder
from engine.prompt.attachments import Attachment, user_message
from engine.prompt.budget import trim
from engine.prompt.options import context_for
from engine.prompt.prompter import Prompter


@dataclass(frozen=True)
class ContextUsage:
    """How many tokens a prompt takes, out of the `context` that is available."""

    tokens: int
    context: int
    left_out: int  # how many of the oldest messages do not fit
    attachments: dict[Attachment, int]  # how many tokens each attached file takes
    thinks: bool | None  # whether the reply would begin with thinking; None if the template has no switch for that

    @property
    def fits(self) -> bool:
        return self.tokens < self.context


class TokenMeter:
    """Measures prompts for the model in `folder`, and remembers the token counts of the current attachments."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config, self._prompter = open_folder(folder).config, Prompter(folder)
        self._costs: dict[Attachment, int] = {}
        on, off, usual = (self._prompt_with(think) for think in (True, False, None))
        self._usually_thinks = None if on == off else usual != off

    def measure(self, messages: list[Message], attachments: Sequence[Attachment], options: Options) -> ContextUsage:
        """Return the usage of `messages`, which already include the `attachments`, and each attachment's share."""
        context = min(context_for(options.context, self._config), self._config.model.context_length)
        _, needed, left_out = trim(self._prompter.using(options), messages, context, options.max_tokens)
        self._costs = {file: self._costs.get(file) or self._cost_of(file) for file in attachments}
        thinks = self._usually_thinks if None in (self._usually_thinks, options.think) else options.think
        return ContextUsage(needed, context, left_out, self._costs, thinks)

    def _cost_of(self, file: Attachment) -> int:
        if not (message := user_message("", [file])).images:
            return self._prompter.count(message.content)
        return len(self._prompter.encode([message])) - len(self._prompter.encode([Message("user", "")]))

    def _prompt_with(self, think: bool | None) -> list[int]:
        return self._prompter.using(Options(think=think)).encode([Message("user", "Hello.")])
