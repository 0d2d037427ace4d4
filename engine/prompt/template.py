"""Render a conversation with a model's chat template, and say why if the template fails."""

import functools
import uuid
from pathlib import Path
from typing import Any

import jinja2

from engine.base.errors import UserError
from engine.prompt.sandbox import ChatTemplate, LimitError

Messages = list[dict[str, Any]]  # a content is a string, and a message with images has their number as "images"
_PLAIN = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"
_QUOTED_CHARACTERS = 300


class ModelTemplate:
    """The chat template of the model in `folder`. Without a `source`, the prompt is a plain transcript.

    `image_mark` is what the template writes for an image, if the model can see.
    """

    def __init__(self, source: str | None, variables: dict[str, object], folder: Path, image_mark: str = "") -> None:
        self._template, self._variables, self._folder = ChatTemplate(source or _PLAIN), variables, folder
        self._image_mark = image_mark

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether a message's content can be a list of images and texts. Some templates take nothing else."""
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}
        try:
            return bool(self._image_mark) and self._image_mark in self._run([question], {})
        except Exception:
            return False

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

    def render(self, messages: Messages, **choices: object) -> str:
        """Return the prompt's text. A system prompt that the template has no place for precedes the first message.

        `choices` are further variables for the template, such as the tools.
        """
        system = [message["content"] for message in messages if message["role"] == "system"]
        if system and not self.takes_system_prompt:
            messages = [message for message in messages if message["role"] != "system"]
            first = messages.pop(0) if messages and messages[0]["role"] == "user" else {}
            texts = [*system, *([first["content"]] if first else [])]
            messages.insert(0, first | {"role": "user", "content": "\n\n".join(texts)})
        try:
            return self._render(messages, choices)
        except Exception as error:
            raise self._failure(error, messages) from None

    def _render(self, messages: Messages, choices: dict[str, object] | None = None) -> str:
        def with_images(message: dict[str, Any]) -> dict[str, Any]:
            own, text = dict(message), message["content"]
            count = own.pop("images", 0)
            if self._takes_parts and message["role"] != "tool":
                return own | {"content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}
            return own | {"content": self._image_mark * count + text}

        return self._run([with_images(message) for message in messages], choices or {})

    def _run(self, messages: Messages, choices: dict[str, object]) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._template.render(messages=messages, **usual | self._variables | choices)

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
