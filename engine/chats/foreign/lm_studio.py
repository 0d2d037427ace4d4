"""Read one of LM Studio's conversation files. It publishes no schema, so this follows public samples.

A file lists messages, each with its versions. The message that follows belongs to the version that is selected.
"""

import re
from typing import Any

import msgspec

from engine.chats.foreign.messages import Heading, LeftOut, Said, chat_of
from engine.chats.records import Chat

SUFFIX = ".conversation.json"


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    file_type: str | None = None
    is_structural: bool = False  # it is a marker of the model's, such as a tag around its thinking


class _Style(msgspec.Struct):
    type: str | None = None


class _Step(msgspec.Struct, rename="camel"):
    content: list[_Part] | None = None
    style: _Style | None = None
    step_identifier: str = ""


class _Sender(msgspec.Struct, rename="camel"):
    sender_name: str | None = None


class _Version(_Step, rename="camel"):
    role: str = ""
    steps: list[_Step] | None = None
    sender_info: _Sender | None = None


class _Message(msgspec.Struct, rename="camel"):
    versions: list[_Version]
    currently_selected: int = 0


class _Field(msgspec.Struct):
    key: str
    value: Any = None


class _Settings(msgspec.Struct):
    fields: list[_Field] = []


class _Conversation(msgspec.Struct, rename="camel"):
    messages: list[_Message]
    name: str | None = None
    pinned: bool = False
    created_at: float | None = None  # in milliseconds, like the next two
    user_last_messaged_at: float | None = None
    assistant_last_messaged_at: float | None = None
    system_prompt: str | None = None
    per_chat_prediction_config: _Settings | None = None


def is_conversation(document: dict[str, Any]) -> bool:
    messages = document.get("messages")
    return isinstance(messages, list) and all(isinstance(each, dict) and "versions" in each for each in messages)


def read_conversation(document: object, left_out: LeftOut) -> Chat:
    """Count in `left_out` what a chat here cannot hold. Raise a msgspec.ValidationError if it has another form."""
    own, messages, parent = msgspec.convert(document, _Conversation), list[Said](), None
    for at, message in enumerate(each for each in own.messages if each.versions):
        versions = [_said(f"{at}.{index}", parent, each, left_out) for index, each in enumerate(message.versions)]
        parent = versions[min(max(message.currently_selected, 0), len(versions) - 1)].key
        messages += versions
    fields = (own.per_chat_prediction_config or _Settings()).fields
    system = next((each.value for each in fields if each.key == "llm.prediction.systemPrompt"), None)
    latest_ms = max(own.user_last_messaged_at or 0, own.assistant_last_messaged_at or 0)
    heading = Heading(
        "LM Studio",
        identity=f"{own.created_at} {messages[0].text if messages else ''}",
        title=own.name,
        created=(own.created_at or 0) / 1000,
        updated=latest_ms / 1000,
        shown=parent,
        system=system if isinstance(system, str) else own.system_prompt or "",
        pinned=own.pinned,
    )
    return chat_of(heading, messages)


def _said(key: str, parent: str | None, version: _Version, left_out: LeftOut) -> Said:
    texts, thoughts, steps = list[str](), list[str](), version.steps or [version]
    for step in steps:
        parts = step.content or []
        text = "".join(part.text for part in parts if part.type == "text" and not part.is_structural)
        (thoughts if step.style and step.style.type == "thinking" else texts).append(text.strip("\n"))
        for part in (part for part in parts if part.type != "text"):
            if part.type == "file":
                left_out["images" if part.file_type == "image" else "files"] += 1
            else:
                left_out["tool steps" if part.type.startswith("tool") else "other parts of messages"] += 1
    text, thinking = ("\n\n".join(filter(None, each)) for each in (texts, thoughts))
    if version.role == "user":
        return Said(key, parent, "user", text)
    if version.role != "assistant":
        left_out["other parts of messages"] += bool(text)
        return Said(key, parent, None)
    began_ms = re.match(r"\d{13}", steps[0].step_identifier)
    model = version.sender_info.sender_name if version.sender_info else None
    return Said(key, parent, "assistant", text, thinking, int(began_ms[0]) / 1000 if began_ms else None, model)
