"""Read one conversation of ChatGPT's export. OpenAI publishes no schema, so this follows public samples."""

import re
from typing import Any

import msgspec

from engine.chats.foreign.messages import Heading, LeftOut, Said, chat_of
from engine.chats.records import Chat

# These characters enclose a widget, such as a citation, whose content is elsewhere.
_WIDGET = re.compile("\ue200([^\ue200\ue201]*)\ue201|[\ue203\ue204\ue206]")
_ENTITY_NAME = re.compile('entity\ue202\\["[^"]*", ?"([^"]*)"')
_NOT_SAID = ("reasoning_recap", "model_editable_context")


class _Author(msgspec.Struct):
    role: str


class _Thought(msgspec.Struct):
    content: str | None = None


class _Content(msgspec.Struct):
    content_type: str = "text"
    parts: list[Any] | None = None
    thoughts: list[_Thought] | None = None
    user_profile: str | None = None
    user_instructions: str | None = None


class _Attachment(msgspec.Struct):
    name: str | None = None
    mime_type: str | None = None


class _Metadata(msgspec.Struct):
    model_slug: str | None = None
    is_visually_hidden_from_conversation: bool | None = None
    attachments: list[_Attachment] | None = None


class _Message(msgspec.Struct):
    author: _Author
    content: _Content | None = None
    create_time: float | None = None
    recipient: str | None = None
    metadata: _Metadata | None = None


class _Node(msgspec.Struct):
    message: _Message | None = None
    parent: str | None = None


class _Conversation(msgspec.Struct):
    mapping: dict[str, _Node]
    id: str | None = None
    conversation_id: str | None = None
    title: str | None = None
    create_time: float | None = None
    update_time: float | None = None
    current_node: str | None = None


def is_conversation(document: object) -> bool:
    return isinstance(document, dict) and "mapping" in document


def read_conversation(document: object, left_out: LeftOut) -> Chat:
    """Count in `left_out` what a chat here cannot hold. Raise a msgspec.ValidationError if it has another form."""
    own = msgspec.convert(document, _Conversation)
    contents = (node.message.content for node in own.mapping.values() if node.message and node.message.content)
    instructions = (text for each in contents for text in (each.user_profile, each.user_instructions) if text)
    identity = own.conversation_id or own.id or f"{own.create_time} {min(own.mapping, default='')}"
    system = "\n\n".join(dict.fromkeys(instructions))
    heading = Heading("ChatGPT", identity, own.title, own.create_time, own.update_time, own.current_node, system)
    return chat_of(heading, [_said(key, node, left_out) for key, node in own.mapping.items()])


def _said(key: str, node: _Node, left_out: LeftOut) -> Said:
    message, link = node.message, Said(key, node.parent, None)
    if message is None or (content := message.content) is None:
        return link
    role, metadata = message.author.role, message.metadata or _Metadata()
    is_context = role == "system" or content.content_type in (*_NOT_SAID, "user_editable_context")
    if is_context or metadata.is_visually_hidden_from_conversation:
        return link
    text = _text_of(content, left_out)
    if role not in ("user", "assistant") or message.recipient not in (None, "all"):
        left_out["tool steps"] += 1
        return link
    files = [each for each in metadata.attachments or [] if not (each.mime_type or "").startswith("image/")]
    left_out["files"] += len(files)
    left_out["other parts of messages"] += content.parts is None and content.thoughts is None
    if role == "user":
        return Said(key, node.parent, "user", text, created=message.create_time)
    thinking = "\n\n".join(each.content for each in content.thoughts or [] if each.content)
    return Said(
        key, node.parent, "assistant", _WIDGET.sub(_shown, text), thinking, message.create_time, metadata.model_slug
    )


def _text_of(content: _Content, left_out: LeftOut) -> str:
    texts = []
    for part in filter(None, content.parts or []):
        own = part if isinstance(part, dict) else {"text": part}
        if isinstance(own.get("text"), str):  # as in what was said by voice
            texts.append(own["text"])
        else:
            left_out["images" if own.get("content_type") == "image_asset_pointer" else "other parts of messages"] += 1
    return "\n".join(texts)


def _shown(widget: re.Match[str]) -> str:
    """Return the words that a widget stood for in the text. Only one for a person, a place or a thing has any."""
    return name[1] if (name := _ENTITY_NAME.match(widget[1] or "")) else ""
