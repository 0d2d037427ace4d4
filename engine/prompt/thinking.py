"""Separate a reasoning model's thinking from its answer.

Most models put their thinking between two tags. The chat template may have written the opening tag already, and the
reply then begins inside the thinking: `Outcome.began_in_thinking` says so. gpt-oss instead writes a series of messages,
each with a header that names its channel.
"""

import re
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

_THINK, _GEMMA, _ANALYSIS = "<think>", "<|channel>thought", "<|channel|>analysis<|message|>"
CLOSING_TAGS = {  # by their opening tags
    _THINK: "</think>",
    _GEMMA: "<channel|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    _ANALYSIS: "<|end|><|start|>",
}
_CHANNEL_STARTS = ("<|channel|>", "<|start|>assistant<|channel|>")
_CHANNEL_ENDS = ("<|end|>", "<|return|>", "<|call|>", "<|start|>")
_CHANNEL_END = re.compile("|".join(map(re.escape, _CHANNEL_ENDS)))
_HEADER_END = "<|message|>"
_CLOSE_ALONE = re.compile(r"\n</think>[ \t]*\n")


class Parts(NamedTuple):
    """A reply, split into the model's thinking and its answer. Either may be empty."""

    thinking: str
    answer: str
    is_thinking: bool = False  # the answer has not begun


class Span(NamedTuple):
    """A stretch of a reply. A marker is a tag or a channel's header, and belongs to neither of the two parts."""

    kind: Literal["marker", "thinking", "answer"]
    text: str


def split_thinking(reply: str, began_in_thinking: bool | None = None, *, is_growing: bool = False) -> Parts:
    """Split a reply, which may be unfinished. One that does not start with its thinking is all answer.

    `began_in_thinking` is the Outcome's field of that name. If it is None, a closing tag on a line of its own ends the
    thinking. While the reply `is_growing`, an ending that may be the first characters of a marker is left out.
    """
    reply = with_opening_tag(reply, began_in_thinking)
    if is_growing and any(tag.startswith(reply.lstrip()) for tag in (*CLOSING_TAGS, *_CHANNEL_STARTS)):
        return Parts("", "", bool(began_in_thinking))
    spans = spans_of(reply, is_growing=is_growing)
    if len(spans) > 1 or reply.lstrip().startswith(_CHANNEL_STARTS):
        thinking = "\n\n".join(filter(None, (text.strip() for kind, text in spans if kind == "thinking")))
        answers = [text.lstrip("\n") for kind, text in spans if kind == "answer"]
        return Parts(thinking, "\n\n".join(filter(None, answers)), not answers)
    close = _CLOSE_ALONE.search(reply) if began_in_thinking is None else None
    if close and reply.count("```", 0, close.start()) % 2 == 0:  # inside a code block, the tag is merely quoted
        return Parts(reply[: close.start()].strip(), reply[close.end() :].lstrip("\n"))
    return Parts("", reply)


def answer_of(reply: str, began_in_thinking: bool | None = None) -> str:
    """Return a reply's answer without its thinking, or the thinking if there is no answer."""
    thinking, answer, _ = split_thinking(reply, began_in_thinking)
    return answer or thinking


def with_opening_tag(reply: str, began_in_thinking: bool | None) -> str:
    """Return a reply as a message that any model can read, with the opening tag that its prompt held."""
    if not began_in_thinking or opening_tag(reply):
        return reply
    tag = next((tag for tag, closing in CLOSING_TAGS.items() if closing in reply), _THINK)
    return f"{tag}\n{reply}"


def opening_tag(reply: str) -> str:
    """Return the tag with which a reply opens its thinking, or the empty string."""
    text = reply.lstrip()
    return next((tag for tag in CLOSING_TAGS if text.startswith(tag)), "")


def opens_thinking(prompt: str) -> str:
    """Return the opening tag with which a rendered prompt ends, if the reply begins inside its thinking."""
    return next((tag for tag in CLOSING_TAGS if prompt.rstrip().endswith(tag)), "")


def tag_in(template: str) -> str:
    """Return the opening tag that a chat template knows, or the empty string."""
    return next((tag for tag, closing in CLOSING_TAGS.items() if tag in template or closing in template), "")


def as_earlier_reply(reply: str) -> str:
    """Return a reply in the form in which a chat template takes it, once another message follows it.

    Thinking in channels is left out, as those models expect. Thinking between tags stays, since each template has its
    own rule for dropping it. Those rules look for the closing tag, which is added if the reply was cut short.
    """
    tag, parts = opening_tag(reply), split_thinking(reply, began_in_thinking=False)
    if tag == _GEMMA or reply.lstrip().startswith(_CHANNEL_STARTS):
        return parts.answer
    return f"{reply}\n{CLOSING_TAGS[tag]}" if parts.is_thinking else reply


def marker_tokens(control_tokens: Container[str]) -> list[str]:
    """Return those of a model's control tokens that mark its thinking, and so must stay in the text of a reply."""
    markers = [*CLOSING_TAGS, *CLOSING_TAGS.values(), "<|channel>"]
    if "<|channel|>" in control_tokens:  # other models use some of these names for other purposes
        markers += ["<|channel|>", "<|constrain|>", _HEADER_END, *_CHANNEL_ENDS]
    return [marker for marker in markers if marker in control_tokens]


def spans_of(reply: str, *, is_growing: bool = False) -> list[Span]:
    """Cut a reply at its markers. Unless it `is_growing`, the spans add up to the reply."""
    if reply.lstrip().startswith(_CHANNEL_STARTS):
        return list(_channel_spans(reply, is_growing))
    if not (tag := opening_tag(reply)):
        is_cut_tag = reply.startswith("<|channel>") and _GEMMA.startswith(reply)  # the only tag of several tokens
        return [Span("marker" if is_cut_tag else "answer", reply)]
    start = reply.index(tag) + len(tag)
    thinking, closing, answer = reply[start:].partition(CLOSING_TAGS[tag])
    if not closing and is_growing:
        thinking = without_start_of(thinking, CLOSING_TAGS[tag])
    spans = [Span("marker", reply[:start]), Span("thinking", thinking)]
    return [*spans, Span("marker", closing), Span("answer", answer)] if closing else spans


def _channel_spans(reply: str, is_growing: bool) -> Iterator[Span]:
    """Yield each header and each message. The final channel is the answer, and the others are thinking."""
    at = 0
    while (header_end := reply.find(_HEADER_END, at)) >= 0:
        start = header_end + len(_HEADER_END)
        yield Span("marker", header := reply[at:start])
        end = _CHANNEL_END.search(reply, start)
        at = end.start() if end else len(reply)
        text = without_start_of(reply[start:], *_CHANNEL_ENDS) if is_growing and not end else reply[start:at]
        yield Span("thinking" if re.search(r"<\|channel\|>\s*(analysis|commentary)", header) else "answer", text)
    # What is left is normally the start of a header. If it has more words than that, the model has left the format.
    begun = re.match(r"(?:\s*<\|\w+\|>(?:assistant|analysis|commentary|final)?)*", reply[at:])
    rest = at + (begun.end() if begun else 0)
    is_header = not reply[rest:].strip() or re.fullmatch(r"[a-z<|]{0,24}| ?(to?|to=\S*( \S*)?)", reply[rest:])
    yield Span("marker", reply[at:] if is_header else reply[at:rest])
    if not is_header:
        yield Span("answer", reply[rest:])


def without_start_of(text: str, *markers: str) -> str:
    """Return a text without an ending that may be the first characters of one of the markers."""
    starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
    return text.removesuffix(max((start for start in starts if text.endswith(start)), key=len, default=""))
