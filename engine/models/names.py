"""Names and defaults, which commands need before any heavy import."""

import re
from pathlib import Path
from typing import Literal

from engine.base.errors import UsageError

Precision = Literal["fp32", "int8", "int4"]

# A small model loses much at 4 bits: SmolLM2-135M then agrees with fp32 on about three tokens in four.
DEFAULT_PRECISION: Precision = "int8"
DEFAULT_CONTEXT = 4096  # the runtime's own default is the model's whole context, allocated up front
STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")

_NAME = re.compile(r"(?!(?i:con|prn|aux|nul|com\d|lpt\d)(\.|$))\w([\w.+ ()-]{0,98}[\w)])?")  # legal on Windows too
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+(/.*)?$")


def require_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(f"'{name}' cannot be a name. Use up to 100 letters, digits, spaces and . + - ( ).")
    return name


def legal_name(text: str) -> str:
    name = re.sub(r"[^\w.+ ()-]+", "-", text)[:80].strip(".+ (-")
    return name if _NAME.fullmatch(name) else f"model-{name}".rstrip("-")


def natural_name(folder: Path) -> str:
    """Caches end their paths in a commit or a version, which is no name."""
    if match := _IN_HUB_CACHE.search(folder.as_posix()):
        return f"{match[2]}-{folder.name}" if match[3] else match[2]
    return folder.parent.name if re.fullmatch(r"v\d+", folder.name) else folder.name


def cached_repository(folder: Path) -> str | None:
    match = _IN_HUB_CACHE.search(folder.as_posix())
    return f"{match[1]}/{match[2]}" if match else None
