"""Count what the next message would take of the context, with the model's own tokenizer and without a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.case import Message, Options
from engine.models.folder import open_folder
from engine.prompt.attachments import Attachment, with_attachments
from engine.prompt.budget import trim
from engine.prompt.options import context_for
from engine.prompt.prompter import Prompter


@dataclass(frozen=True)
class ContextUsage:
    tokens: int
    context: int
    left_out: int  # how many of the oldest messages
    attachments: dict[Attachment, int]  # the tokens of each

    @property
    def fits(self) -> bool:
        return self.tokens < self.context


class TokenMeter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config, self._prompter = open_folder(folder).config, Prompter(folder)
        self._costs: dict[Attachment, int] = {}

    def measure(self, messages: list[Message], attachments: Sequence[Attachment], options: Options) -> ContextUsage:
        context = min(context_for(options.context, self._config), self._config.model.context_length)
        tokens, left_out = trim(self._prompter, messages, context, options.max_tokens)
        self._costs = {
            file: self._costs.get(file) or self._prompter.count(with_attachments("", [file])) for file in attachments
        }
        return ContextUsage(len(tokens), context, left_out, self._costs)
