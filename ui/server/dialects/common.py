"""What the dialects share when they translate a request: its conversation, images, tools and options."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from engine import prompt
from engine.case import SEED_LIMIT, Image, Message, Options, ToolCall
from ui.server.errors import invalid, unsupported
from ui.server.limits import MOST_IMAGES, MOST_MESSAGES, MOST_TEXTS
from ui.server.writer import Json

ANY_OBJECT = {"type": "object"}
_ID_CHARACTERS = 9  # Mistral's templates refuse any other length
# One coding agent opens its system prompt with this. It differs each time, so no prompt would ever be in the cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)


def conversation(messages: Sequence[Message], param: str = "messages") -> list[Message]:
    """Return the messages in the order that every chat template takes: one system prompt, and then turns.

    A later system message becomes part of the user's turn in its place, so that the start of the prompt stays the same.
    """
    if not 0 < len(messages) <= MOST_MESSAGES:
        raise invalid(param, f"has {len(messages):,} messages, but must have 1 to {MOST_MESSAGES:,}. Correct it.")
    if sum(len(message.images) for message in messages) > MOST_IMAGES:
        raise invalid(param, f"has more than {MOST_IMAGES} images, which is the limit. Send fewer.")
    turns: list[list[Message]] = []
    for message in _with_images_from_the_user(messages):
        if message.role == "system":
            if not (text := _BILLING_HEADER.sub("", message.content)):
                continue
            message = Message("system" if not turns or turns[-1][0].role == "system" else "user", text)
        if turns and turns[-1][0].role == message.role != "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    if not turns:
        raise invalid(param, "has no text. Give it a message.")
    return [_joined(turn) for turn in turns]


def image_from(data: str, param: str, *, is_url: bool = False) -> Image:
    """Return the image in Base64 or in a data URL. No address is ever fetched, and no file is read."""
    if data.startswith("data:"):
        data = data.partition(",")[2]
    elif is_url:
        raise unsupported(param, "images by address", "Send the image's content, as a data: URL in Base64.")
    try:
        return Image("The image", base64.b64decode("".join(data.split()), validate=True))
    except ValueError:
        raise invalid(param, "has an image that is not in Base64. Send the file's content, not its name.") from None


def tool_call(name: str, arguments: str | Json | None, call_id: str, param: str) -> ToolCall:
    """Return a call from an earlier turn. Its arguments may be an object, or the JSON of one."""
    try:
        given = json.loads(arguments) if isinstance(arguments, str) and arguments.strip() else arguments or {}
        json.dumps(given, ensure_ascii=False).encode()  # which refuses half of a surrogate pair
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise invalid(param, "has a tool call whose arguments are not a JSON object. Correct them.")
    return ToolCall(name, given, call_id)


def tool(name: str, description: str | None, parameters: Json | bool | None, strict: bool | None = None) -> Json:
    """Describe a tool as chat templates expect it. Its schema is passed on whole."""
    if not name:
        raise invalid("tools", "has a tool without a name. Give it one.")
    if not isinstance(parameters, dict):
        parameters = ANY_OBJECT if parameters else {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def tool_options(
    tools: list[Json], choice: str | None, named: Sequence[str] = (), *, is_parallel: bool | None = None
) -> Json:
    """Return the fields of Options for a choice of "auto", "none" or "required", among all tools or those `named`."""
    names = [each["function"]["name"] for each in tools]
    if choice not in (None, "auto", "none", "required"):
        raise unsupported("tool_choice", f"the tool_choice '{choice}'", "Use auto, none, required or a function.")
    if unknown := set(named) - set(names):
        raise invalid("tool_choice", f"names '{min(unknown)[:100]}', which is not among the tools. Add it there.")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but there are no tools. Add some.")
    if choice == "none" or not tools:
        return {}
    if choice == "required":
        return {"tools": tools, "must_call": tuple(named or names), "single_call": is_parallel is False or None}
    offered = [each for each, name in zip(tools, names, strict=True) if not named or name in named]
    return {"tools": offered, "single_call": is_parallel is False or None}


def options_from(
    *,
    max_tokens: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    top_k: int | None = None,
    **others: Any,
) -> Options:
    """Return the options of a request. As on other local servers, -1 means no limit or no seed."""
    stops = [stop] if isinstance(stop, str) else stop or []
    options = Options(
        max_tokens=None if max_tokens in (-1, -2) else max_tokens,
        stop=tuple(filter(None, stops)),
        top_k=0 if top_k == -1 else top_k,
        **others,
    )
    if options.think is None and (options.must_call or options.json_schema is not None):
        options = replace(options, think=False)  # a program that waits for JSON has seldom left room for thinking
    return options if seed in (None, -1) else replace(options, seed=(seed or 0) % SEED_LIMIT)


def thinks(effort: str | bool | None) -> bool | None:
    """Chat templates have a switch for thinking, and no levels."""
    return None if effort is None else effort not in (False, "none", "minimal")


def texts_to_embed(given: str | Sequence[object]) -> list[Message]:
    texts = [given] if isinstance(given, str) else given
    if not 0 < len(texts) <= MOST_TEXTS:
        raise invalid("input", f"has {len(texts):,} texts, but must have 1 to {MOST_TEXTS:,}. Correct it.")
    if not all(isinstance(text, str) for text in texts):
        step = "Tokens differ between models, so send text. In LangChain, set check_embedding_ctx_length=False."
        raise unsupported("input", "an input that is not text", step)
    return [Message("user", str(text)) for text in texts]


def shortened(vectors: list[list[float]], dimensions: int | None) -> list[list[float]]:
    """Return the first dimensions of each vector, again with a length of 1."""
    if dimensions is None:
        return vectors
    if not 0 < dimensions <= len(vectors[0]):
        raise invalid("dimensions", f"is {dimensions}, but this model's vectors have {len(vectors[0])}. Lower it.")
    starts = (vector[:dimensions] for vector in vectors)
    return [[value / length for value in start] for start in starts if (length := math.hypot(*start) or 1)]


def _with_images_from_the_user(messages: Iterable[Message]) -> Iterable[Message]:
    """Templates take images only from the user, so those in tools' results follow them in a message of their own."""
    waiting: list[Image] = []
    for message in messages:
        if waiting and message.role != "tool":
            yield Message("user", "", tuple(waiting))
            waiting = []
        if message.images and message.role not in ("user", "tool"):
            raise unsupported("messages", f"images in a message of the {message.role}", "Move them to the user's.")
        waiting += message.images if message.role == "tool" else ()
        yield replace(message, images=()) if message.role == "tool" else message
    if waiting:
        yield Message("user", "", tuple(waiting))


def _joined(turn: list[Message]) -> Message:
    return Message(
        turn[0].role,
        "\n\n".join(message.content for message in turn if message.content),
        tuple(prompt.checked_image(image) for message in turn for image in message.images),
        tuple(replace(call, id=_short(call.id)) for message in turn for call in message.tool_calls),
        turn[0].tool_call_id and _short(turn[0].tool_call_id),
    )


def _short(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_CHARACTERS]
