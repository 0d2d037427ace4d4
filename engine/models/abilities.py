"""Tell from a model's own files what it can do besides chatting."""

import contextlib
import re
from pathlib import Path
from typing import Literal

from engine.base.errors import UserError
from engine.models.template import read_template
from engine.models.traits import read_traits

Ability = Literal["tools", "vision", "thinking", "embeddings"]
ToolFormat = Literal["harmony", "gemma", "xml", "python", "mistral", "json list", "json", "bare json"]

# One family can have several formats, as Granite has, so the template decides. The first mark that it has counts.
_TOOL_MARKS: dict[str, ToolFormat] = {
    "<|channel|>": "harmony",
    "<|tool_call>": "gemma",
    "<function=": "xml",
    "<|tool_call_start|>": "python",
    "<|tool_list_start|>": "python",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call|>": "json list",
    "<tool_call>": "json",
    "List of tools: [": "python",
    "<|start_header_id|>": "bare json",
}
_READS_TOOLS = re.compile(r"(\b(if|in|or|and|not)|=|\{\{)[-\s(]{1,4}tools\b\s*(\b(is|and|or|else)\b|[-%|}\[)])")
_THINKS = re.compile(r"enable_thinking|reasoning_effort|\[THINK\]|\bif thinking\b")


def abilities_of(folder: Path) -> list[Ability]:
    """Return the abilities of the model in a folder. One whose files cannot be read has none."""
    with contextlib.suppress(UserError, OSError):
        traits = read_traits(folder)
        return abilities(read_template(folder), sees=traits.images is not None, embeds=traits.is_embedder)
    return []


def abilities(template: str | None, *, sees: bool, embeds: bool) -> list[Ability]:
    """Return the abilities that follow from a chat template, and from what is known of the model's parts."""
    template = "" if embeds else template or ""  # an embedding model often inherits its base model's template
    # Many templates know the tag only to remove it from earlier replies. One that writes it for the next reply thinks.
    _, asks, opening = template.rpartition("add_generation_prompt")
    found: dict[Ability, object] = {
        "tools": tool_format(template),
        "vision": sees,
        "thinking": _THINKS.search(template) or (asks and "<think>" in opening),
        "embeddings": embeds,
    }
    return [ability for ability, is_there in found.items() if is_there]


def tool_format(template: str | None) -> ToolFormat | None:
    """Return the form in which a model writes its calls, or None if its template has no place for tools."""
    if not template or not _READS_TOOLS.search(template):
        return None
    return next((name for mark, name in _TOOL_MARKS.items() if mark in template), "json")
