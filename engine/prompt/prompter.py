"""Render a model's chat template and tokenise the result, in such a way that a message cannot inject control tokens."""

import copy
import os
import re
import uuid
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream

from engine.base.errors import UserError
from engine.base.files import read_json
from engine.case import Message, Options
from engine.models.abilities import tool_format
from engine.models.template import template_source
from engine.models.traits import read_traits
from engine.prompt import grammar, thinking, tool_calls
from engine.prompt.limits import require_short
from engine.prompt.seeing import IMAGE_TOKEN, Seeing, images_in
from engine.prompt.template import ModelTemplate

# The tokenizer needs about 500 bytes for each character, so a longer text than this is counted in parts.
_PART_CHARACTERS = 50_000
_TOKENS_PER_CUT = 16  # the most that cutting a text in two is taken to add
_SYSTEM_PROMPT_MOVED = "This model has no place for a system prompt, so yours was put before the first message."
_NO_THINKING_SWITCH = "This model's chat template has no switch for thinking, so that choice had no effect."


class TooManyTokensError(Exception):
    """A prompt is certainly longer than was allowed. `estimate` is worked out from its start and its length."""

    def __init__(self, estimate: int) -> None:
        self.estimate = estimate


class Framing(NamedTuple):
    """What a chat template makes of a conversation, apart from its tokens."""

    begins_in_thinking: bool
    continues_in_thinking: bool  # the same, for the text that is added to a reply which has begun already
    notices: list[str]


class Prompter:
    """Turns messages into a model's prompt tokens, and the tokens of its reply into text.

    The prompt equals that of transformers' apply_chat_template token for token, unless a message spells out a control
    token such as <|im_end|>, which stays plain text here. To achieve that, the tokenizer is told to treat control
    tokens as text, and is given an unguessable alias for each. Only those that the template wrote are swapped for
    aliases.
    """

    def __init__(self, folder: Path) -> None:
        self._tokenizer = _load_tokenizer(folder / "tokenizer.json")
        config_path = folder / "tokenizer_config.json"
        config = read_json(config_path, dict[str, Any]) if config_path.exists() else {}
        source = template_source(folder, config)
        self.has_template = source is not None
        variables: dict[str, object] = {
            name: value.get("content") if isinstance(value, dict) else value
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (value := config.get(name))
        }
        self.seeing, self.tool_format = Seeing(read_traits(folder).images), tool_format(source)
        self._template = ModelTemplate(source, variables, folder, self.seeing.placeholder)
        self._choices: dict[str, object] = {}
        self._thinking_tag, self._start = thinking.tag_in(source or ""), str(variables.get("bos_token", ""))
        self._options = Options()
        end = self._tokenizer.token_to_id(str(variables.get("eos_token", "")))
        self.end_tokens: list[int] = [] if end is None else [end]
        self._mark = uuid.uuid4().hex
        self._split_mark, self._image_alias = f"-{self._mark}-", f"<{self._mark}:image>"
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}
        self._gap_alias = f"<{self._mark}:gap>"
        self._plain_markers = _plain_markers(self._tokenizer, source or "")
        self._add_aliases()
        markers = {self._tokenizer.token_to_id(marker) for marker in thinking.marker_tokens(self._aliases)}
        # A model whose vocabulary is padded can emit the ids that the aliases took, so those are hidden too.
        self._hidden = {*self._real_ids, *self._real_ids.values(), self._gap} - markers
        longest_first = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(longest_first)
        image_mark = re.escape(self.seeing.placeholder) or "(?!)"
        self._control_start = re.compile(f"(?=(?:{longest_first}|{image_mark}))(.)", re.DOTALL)

    def using(self, options: Options) -> "Prompter":
        """Return a Prompter for the options' task, tools, and choice about thinking."""
        own, choices = copy.copy(self), _thinking_choices(options.think)
        if options.tools:
            if not self.tool_format:
                raise UserError(
                    "This model's chat template has no place for tools. Choose a model that is marked for them."
                )
            choices["tools"] = self._masked_data(options.tools)
            own._hidden = self._hidden - {*map(self._tokenizer.token_to_id, tool_calls.marker_tokens(self.tool_format))}
        own._choices, own._options = choices, options
        return own

    def encode(self, messages: list[Message], most_tokens: int | None = None) -> list[int]:
        """Return the prompt that asks the model for its next reply.

        If the last message is the assistant's, the model is to continue it, so its text follows the prompt that it
        began from. An image's tokens are IMAGE_TOKEN. A long prompt that is far beyond `most_tokens` raises a
        TooManyTokensError, before most of the work.
        """
        for message in messages:
            require_short(message.content)
        if task := self._options.task:
            text = "".join(message.content for message in messages)
            is_framed = task == "complete" and bool(self._start) and text.startswith(self._start)
        else:
            text, is_framed = self._prompt(messages), self.has_template
        if task != "embed":  # the text of a completion stands in for a template, and so may have control tokens
            text = self._control.sub(lambda match: self._aliases[match[0]], text).replace(self._split_mark, "")
        if most_tokens is not None and len(text) > _PART_CHARACTERS:
            for parts, (end, tokens) in enumerate(self._counts(text), 1):
                if tokens - parts * _TOKENS_PER_CUT > most_tokens:
                    raise TooManyTokensError(tokens * len(text) // end)
        ids = self._tokenise(text, add_special_tokens=not is_framed)
        return [self._real_ids.get(token, token) for token in ids if token != self._gap]

    def framing(self, messages: list[Message]) -> Framing:
        """Return how the template frames the reply to these messages. Only the system prompt and last turn matter."""
        if self._options.task:
            return Framing(False, False, [])
        earlier, begun = _split_off_begun(messages)
        start = max((at for at, message in enumerate(earlier) if message.role == "user"), default=len(earlier) - 1)
        last_turn = [message for message in earlier[: max(start, 0)] if message.role == "system"] + earlier[start:]
        is_open = bool(last_turn and thinking.opens_thinking(self._render(last_turn)))
        is_moved = any(message.role == "system" for message in earlier) and not self._template.takes_system_prompt
        notices = [_SYSTEM_PROMPT_MOVED] if is_moved else []
        if last_turn and (self._options.think or (self._options.think is False and self._thinking_tag)):
            listed = [self._for_template(message) for message in last_turn]
            if len({self._template.render(listed, **_thinking_choices(think)) for think in (True, False)}) == 1:
                notices.append(_NO_THINKING_SWITCH)
        begins = is_open or bool(thinking.opening_tag(begun))
        return Framing(begins, thinking.split_thinking(begun, begins).is_thinking, notices)

    def grammar(self, messages: list[Message]) -> str | None:
        """Return the grammar that the options hold the reply to, or None if they leave it free."""
        if not grammar.is_constrained(self._options):
            return None
        is_new = not self._options.task and not _split_off_begun(messages)[1]
        writer = grammar.GrammarWriter(self._options, self.tool_format, self.token_id)
        begins = is_new and self.framing(messages).begins_in_thinking
        return writer.write(self._thinking_tag if is_new else "", begins_in_thinking=begins)

    def count(self, text: str) -> int:
        """Return how many tokens a text has by itself, without the chat template."""
        return max((tokens for _, tokens in self._counts(text)), default=0)

    def decode(self, tokens: list[int]) -> str:
        """Return the text of tokens. Control tokens are left out, except for those that mark the model's thinking."""
        shown = [token for token in tokens if token not in self._hidden]
        text: str = self._tokenizer.decode(shown, skip_special_tokens=False)
        return text

    def token_id(self, text: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(text)
        return found

    def token_text(self, token: int) -> str:
        """Return the text of one token, even if it is a control token. Part of a character comes out as U+FFFD."""
        text: str = self._tokenizer.decode([token], skip_special_tokens=False)
        return text

    def text_stream(self, after: Sequence[int] = ()) -> "TextStream":
        """Start decoding a reply token by token.

        When a reply is continued, `after` holds its last token, which can decide whether the next one begins with a
        space.
        """
        return TextStream(self._tokenizer, self._hidden, after)

    def _prompt(self, messages: list[Message]) -> str:
        earlier, begun = _split_off_begun(messages)
        prompt = self.seeing.expand(self._render(earlier), images_in(earlier), self._image_alias)
        begun_text = self._masked_reply(begun)
        if (tag := thinking.opening_tag(begun)) and thinking.opens_thinking(prompt):  # one opening tag is enough
            begun_text = begun_text.partition(tag)[2].removeprefix("\n")
        return prompt + begun_text

    def _counts(self, text: str) -> Iterator[tuple[int, int]]:
        """Count a text in parts, cut before a space. Yield where each part ends, and the tokens up to there."""
        start = tokens = 0
        while start < len(text):
            end = start + _PART_CHARACTERS
            end = len(text) if end >= len(text) else max(text.rfind(" ", start, end), end - 1000)
            tokens += len(self._tokenise(text[start:end], add_special_tokens=False))
            yield end, tokens
            start = end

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
        if self.seeing.placeholder:
            self._tokenizer.add_tokens([AddedToken(self._image_alias, normalized=False)])
            self._real_ids[self._tokenizer.token_to_id(self._image_alias)] = IMAGE_TOKEN
        self._tokenizer.add_tokens([AddedToken(self._gap_alias, normalized=False)])
        self._gap: int = self._tokenizer.token_to_id(self._gap_alias)
        self._tokenizer.encode_special_tokens = True

    def _masked(self, text: str) -> str:
        """Split each control token in a text with a mark, so that it gets no alias. `encode` removes the marks."""
        return self._control_start.sub(rf"\g<1>{self._split_mark}", text)

    def _masked_reply(self, reply: str) -> str:
        """Mask a reply, except for the markers of its thinking, which the model wrote as control tokens."""
        markers = thinking.marker_tokens(self._aliases)

        def unmasked(marker: str) -> str:
            for token in markers:
                marker = marker.replace(self._masked(token), token)
            return marker

        spans = ((kind, self._masked(text)) for kind, text in thinking.spans_of(reply))
        return "".join(unmasked(text) if kind == "marker" else text for kind, text in spans)

    def _masked_data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._masked_data(key): self._masked_data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked_data(item) for item in value]
        return self._masked(value) if isinstance(value, str) else value

    def _for_template(self, message: Message) -> dict[str, Any]:
        is_reply, text = message.role == "assistant", message.content
        content = self._masked_reply(thinking.as_earlier_reply(text)) if is_reply else self._masked(text)
        if message.role == "tool":  # it comes from outside, so a gap, which leaves no token, splits these markers too
            content = self._plain_markers.sub(rf"\g<1>{self._gap_alias}", content)
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        extras = {"images": len(message.images), "tool_calls": calls, "tool_call_id": message.tool_call_id}
        return {"role": message.role, "content": content, **self._masked_data({k: v for k, v in extras.items() if v})}

    def _render(self, conversation: list[Message]) -> str:
        return self._template.render([self._for_template(message) for message in conversation], **self._choices)


class TextStream:
    """Turns a reply's tokens into text as they come, holding a character back until its last token has arrived."""

    def __init__(self, tokenizer: Any, hidden: Container[int], after: Sequence[int]) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._stream = DecodeStream([token for token in after if token not in hidden], skip_special_tokens=False)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        if token in self._hidden:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # an invalid byte has changed how earlier bytes decode; the library raises nothing narrower
            self._stream = DecodeStream(skip_special_tokens=False)
            return self.finish()
        self._held = self._held if text is None else []
        return text or ""

    def finish(self) -> str:
        """Return what is still held back, with a replacement mark for an incomplete character."""
        held, self._held = self._held, []
        return str(self._tokenizer.decode(held, skip_special_tokens=False))


def _plain_markers(tokenizer: Any, template: str) -> re.Pattern[str]:
    """Match the first character of each marker, such as </tool_response>, that is a token but no control token."""
    added = (each.content for each in tokenizer.get_added_tokens_decoder().values() if not each.special)
    markers = "|".join(re.escape(text) for text in added if len(text.strip()) > 2 and text in template)
    return re.compile(f"(?=(?:{markers or '(?!)'}))(.)", re.DOTALL)


def _thinking_choices(think: bool | None) -> dict[str, object]:
    """Return the variables under which templates know this switch. gpt-oss always thinks, but can do so briefly."""
    if think is None:
        return {}
    return {"enable_thinking": think, "thinking": think, "reasoning_effort": "medium" if think else "low"}


def _split_off_begun(messages: list[Message]) -> tuple[list[Message], str]:
    """Return the messages that the template gets, and the start of the reply if the last message is one to continue."""
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        return messages[:-1], messages[-1].content
    return messages, ""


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
