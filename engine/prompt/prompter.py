"""Render a model's chat template and tokenise the result, in such a way that a message cannot inject control tokens."""

import json
import os
import re
import time
import uuid
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.case import Message
from engine.models.template import template_source
from engine.prompt.limits import require_short

_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}Assistant:"


class Prompter:
    """Turns messages into a model's prompt tokens, and the tokens of its reply into text.

    The prompt equals that of transformers' apply_chat_template token for token, unless a message spells out a control
    token such as <|im_end|>, which stays plain text here. To achieve that, the tokenizer is told to treat control
    tokens as text, and is given an unguessable alias for each. Only those that the template wrote are swapped for
    aliases.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = _load_tokenizer(folder / "tokenizer.json")
        config_path = folder / "tokenizer_config.json"
        config = read_json(config_path, dict[str, Any]) if config_path.exists() else {}
        source = template_source(folder, config)
        self.has_template = source is not None
        self._source = source or _PLAIN_TEMPLATE
        self._template: jinja2.Template | None = None
        self._variables = {
            name: value.get("content") if isinstance(value, dict) else value
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (value := config.get(name))
        }
        end = self._tokenizer.token_to_id(str(self._variables.get("eos_token", "")))
        self.end_tokens: list[int] = [] if end is None else [end]
        self._mark = uuid.uuid4().hex
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}
        self._add_aliases()
        longest_first = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(longest_first)
        self._control_start = re.compile(f"(?=(?:{longest_first}))(.)", re.DOTALL)

    def encode(self, messages: list[Message]) -> list[int]:
        """Return the prompt that asks the model for its next reply.

        If the last message is the assistant's, the model is to continue it, so its text follows the prompt that it
        began from.
        """
        for message in messages:
            require_short(message.content)
        # While the template renders, this mark splits each control token in a message, so that it gets no alias.
        split_mark = f"-{self._mark}-"
        masked = [
            {"role": message.role, "content": self._control_start.sub(rf"\g<1>{split_mark}", message.content)}
            for message in messages
        ]
        begun = masked.pop()["content"] if messages and messages[-1].role == "assistant" else ""
        text = self._control.sub(lambda match: self._aliases[match[0]], self._render(masked)) + begun
        ids = self._tokenise(text.replace(split_mark, ""), add_special_tokens=not self.has_template)
        return [self._real_ids.get(token, token) for token in ids]

    def count(self, text: str) -> int:
        """Return how many tokens a text has by itself, without the chat template."""
        return len(self._tokenise(text, add_special_tokens=False))

    def decode(self, tokens: list[int]) -> str:
        # A model whose vocabulary is padded can emit the ids that the aliases took.
        text: str = self._tokenizer.decode([token for token in tokens if token not in self._real_ids])
        return text

    def text_stream(self, after: Sequence[int] = ()) -> "TextStream":
        """Start decoding a reply token by token.

        When a reply is continued, `after` holds its last token, which can decide whether the next one begins with a
        space.
        """
        return TextStream(self._tokenizer, self._real_ids, after)

    def _tokenise(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch call releases the GIL. With the plain one, a long text would freeze the window.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _add_aliases(self) -> None:
        controls = {
            token: added for token, added in self._tokenizer.get_added_tokens_decoder().items() if added.special
        }
        self._aliases = {added.content: f"<{self._mark}:{token}>" for token, added in controls.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(
                    self._aliases[added.content], lstrip=added.lstrip, rstrip=added.rstrip, normalized=added.normalized
                )
                for added in controls.values()
            ]
        )
        for token, added in controls.items():
            self._real_ids[self._tokenizer.token_to_id(self._aliases[added.content])] = token
        self._tokenizer.encode_special_tokens = True

    def _render(self, messages: list[dict[str, str]]) -> str:
        try:
            self._template = self._template or _environment().from_string(self._source)
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._variables
            )
        except Exception as error:  # the template is a program from outside, and can raise anything
            has_system = any(message["role"] == "system" for message in messages)
            step = "Try without a system prompt" if has_system else f"Correct the template in {self._folder}"
            raise UserError(f"The model's chat template failed: {error}. {step}, or use another model.") from error


class TextStream:
    """Turns a reply's tokens into text as they come, holding a character back until its last token has arrived."""

    def __init__(self, tokenizer: Any, aliases: Container[int], after: Sequence[int]) -> None:
        self._tokenizer, self._aliases = tokenizer, aliases
        self._stream = DecodeStream(list(after), skip_special_tokens=True)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        if token in self._aliases:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # an invalid byte has changed how earlier bytes decode; the library raises nothing narrower
            self._stream = DecodeStream(skip_special_tokens=True)
            return self.finish()
        self._held = self._held if text is None else []
        return text or ""

    def finish(self) -> str:
        """Return what is still held back, with a replacement mark for an incomplete character."""
        held, self._held = self._held, []
        return str(self._tokenizer.decode(held))


def _load_tokenizer(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path.parent} has no tokenizer.json. Copy it there from the model's original repository.")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a batch of one needs no pool of threads
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is damaged, or a Git LFS pointer ({error}). Download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _Generation(jinja2.ext.Extension):
    """Accepts the {% generation %} block in templates. It only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """Return a sandboxed Jinja environment with the settings and helpers that transformers gives to chat templates."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
    return environment
