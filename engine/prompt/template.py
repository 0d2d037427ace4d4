"""Render a conversation with a model's chat template, and say why if the template fails."""

import functools
import uuid
from pathlib import Path

import jinja2

from engine.base.errors import UserError
from engine.prompt.sandbox import ChatTemplate, LimitError

Messages = list[dict[str, str]]
_PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
_QUOTED_CHARACTERS = 300


class ModelTemplate:
    """The chat template of the model in `folder`. Without a `source`, the prompt is a plain transcript."""

    def __init__(self, source: str | None, variables: dict[str, object], folder: Path) -> None:
        self._template, self._variables, self._folder = ChatTemplate(source or _PLAIN), variables, folder

    @functools.cached_property
    def takes_system_prompt(self) -> bool:
        """Whether the template has a place for a system prompt. Some drop one without a word, and some refuse it."""
        mark, question = uuid.uuid4().hex, {"role": "user", "content": "Hello"}
        try:
            return mark in self._render([{"role": "system", "content": mark}, question])
        except LimitError as error:
            raise self._failure(error, []) from None
        except Exception:  # the template is a program from outside, and can raise anything
            return False

    def render(self, messages: Messages) -> str:
        """Return the prompt's text. A system prompt that the template has no place for precedes the first message."""
        system = [message["content"] for message in messages if message["role"] == "system"]
        if system and not self.takes_system_prompt:
            messages = [message for message in messages if message["role"] != "system"]
            first = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "user" else []
            messages.insert(0, {"role": "user", "content": "\n\n".join(system + first)})
        try:
            return self._render(messages)
        except Exception as error:
            raise self._failure(error, messages) from None

    def _render(self, messages: Messages) -> str:
        return self._template.render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._variables
        )

    def _failure(self, error: Exception, messages: Messages) -> UserError:
        step = f"Use another model, or correct the template in {self._folder}."
        if isinstance(error, LimitError):
            return UserError(f"The model's chat template {error}, so it was stopped. {step}")
        return UserError(f"The model's chat template failed: {self._without_chat_text(error, messages)}. {step}")

    def _without_chat_text(self, error: Exception, messages: Messages) -> str:
        """Describe the template's error without any of the messages, which it may quote, since errors go in reports."""
        try:
            self._render([{"role": message["role"], "content": "[message]"} for message in messages])
        except Exception as without_text:
            return str(without_text)[:_QUOTED_CHARACTERS].rstrip(".")
        # It fails only on this text. What can be told is the part of its error that it spells out itself.
        said = str(error) if type(error) is jinja2.TemplateError else ""
        own = max(
            (phrase for phrase in self._template.phrases if " " in phrase and phrase in said), key=len, default=""
        )
        return f"it cannot take the text of this chat ({own[:_QUOTED_CHARACTERS].strip(' .:') or type(error).__name__})"
